# Tests of the CUDA back end that need no GPU. They compile its real sources as C++, against an
# emulated device whose headers shadow the runtime's and Hopper's.
if(NOT AEGIS_CUDA)
  return()
endif()
find_package(GTest REQUIRED)
include(GoogleTest)

set(backend ${PROJECT_SOURCE_DIR}/src/backend/cuda)
file(GLOB_RECURSE backend_sources CONFIGURE_DEPENDS ${backend}/*.cpp ${backend}/*.cu)
list(REMOVE_ITEM backend_sources ${backend}/driver.cpp)
set_source_files_properties(${backend_sources} PROPERTIES LANGUAGE CXX)
file(GLOB sources CONFIGURE_DEPENDS *.cpp emulator/*.cpp)

# These objects define every symbol of the real back end, so the linker takes none from the archive.
add_executable(aegis_cuda_tests ${sources} ${backend_sources})
target_include_directories(aegis_cuda_tests BEFORE PRIVATE emulator/shadow .)
target_include_directories(aegis_cuda_tests SYSTEM PRIVATE
                           ${CUDAToolkit_INCLUDE_DIRS} ${AEGIS_CUTLASS_INCLUDE})
target_compile_options(aegis_cuda_tests PRIVATE
                       -O1 -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas)
target_link_libraries(aegis_cuda_tests PRIVATE aegis_core GTest::gtest_main ${CMAKE_DL_LIBS})
aegis_unity_group(aegis_cuda_tests tests "^tests/")
aegis_unity_group(aegis_cuda_tests emulator "/emulator/")
aegis_unity_group(aegis_cuda_tests host "^src/.*\\.cpp$")
foreach(sensor attention matmul scores)
  aegis_unity_group(aegis_cuda_tests ${sensor} "^src/backend/cuda/${sensor}/")
endforeach()
# In a unity build, a macro gives each source's registration a name of its own.
set_target_properties(aegis_cuda_tests PROPERTIES UNITY_BUILD_UNIQUE_ID kLoader)
gtest_discover_tests(aegis_cuda_tests TEST_PREFIX cuda_emulated. DISCOVERY_MODE PRE_TEST)
