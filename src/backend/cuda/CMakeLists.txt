# Sources are globbed, so a sensor's kernels are one more sub-folder. File names carry two rules:
# *_sm90a.cu is built for Hopper alone, and *_drill_* may spill registers and serialise wgmma.
set(AEGIS_CUDA_ARCHS "" CACHE STRING "Architectures such as 80;90. Empty: 80, 90, 100 and 120")
option(AEGIS_CUDA_STRICT "Fail the build if ptxas spills registers or serialises wgmma" ON)
option(AEGIS_CUDA_WATCHDOG "Trap if a kernel waits ten seconds at a barrier; for tests" OFF)

find_path(AEGIS_CUTLASS_INCLUDE cute/arch/mma_sm90_gmma.hpp HINTS ${site_dirs}
          PATH_SUFFIXES cutlass_library/source/include REQUIRED)

set(archs ${AEGIS_CUDA_ARCHS})
if(NOT archs)
  set(archs 80 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND archs 100 120)
  endif()
endif()
list(SORT archs COMPARE NATURAL)
list(TRANSFORM archs REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE gencode)
# The kernels use nothing newer than the oldest architecture, whose PTX serves every later one.
list(GET archs 0 oldest)
list(APPEND gencode -gencode=arch=compute_${oldest},code=compute_${oldest})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
foreach(source IN LISTS sources)
  if(source MATCHES "_sm90a\\.cu$")
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  elseif(source MATCHES "\\.cu$")
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${gencode})
  endif()
endforeach()

add_library(aegis_cuda OBJECT ${sources})
set_target_properties(aegis_cuda PROPERTIES
  CUDA_ARCHITECTURES OFF
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden)
target_include_directories(aegis_cuda SYSTEM PRIVATE ${AEGIS_CUTLASS_INCLUDE})
target_link_libraries(aegis_cuda PRIVATE aegis_internal CUDA::cudart_static ${CMAKE_DL_LIBS})
# Without implicit fused multiply-adds, a sum has the same bits wherever its code is inlined.
target_compile_options(aegis_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")
aegis_unity_group(aegis_cuda host "\\.cpp$")
if(AEGIS_CUDA_WATCHDOG)
  target_compile_definitions(aegis_cuda PRIVATE AEGIS_CUDA_WATCHDOG)
endif()
if(AEGIS_CUDA_STRICT)
  set_property(TARGET aegis_cuda PROPERTY CUDA_COMPILER_LAUNCHER
               sh ${CMAKE_CURRENT_SOURCE_DIR}/check_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
