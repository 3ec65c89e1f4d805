# What every source needs in order to compile. Each folder adds its own files to `aegis_core`.
add_library(aegis_internal INTERFACE)
target_include_directories(aegis_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(aegis_internal SYSTEM INTERFACE ${AEGIS_JSON_INCLUDE})

# Static, so that tests can reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/src/backend/(cuda|no_cuda)/")
add_library(aegis_core STATIC ${sources})
target_link_libraries(aegis_core PUBLIC aegis_internal Threads::Threads OpenMP::OpenMP_CXX)
target_compile_options(aegis_core PRIVATE -Wshadow)
target_compile_definitions(aegis_core PRIVATE AEGIS_VERSION="${PROJECT_VERSION}")
set_source_files_properties(backend/cpu/matmul/passes.cpp backend/cpu/scores/passes.cpp
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(AEGIS_DNNL_LIBRARY)
  target_include_directories(aegis_core SYSTEM PRIVATE ${AEGIS_DNNL_INCLUDE})
  target_link_libraries(aegis_core PRIVATE ${AEGIS_DNNL_LIBRARY})
  target_compile_definitions(aegis_core PRIVATE AEGIS_HAS_DNNL)
endif()
aegis_unity_group(aegis_core core "^src/(core/|verify/|inject/|graphs/|backend/devices)")
aegis_unity_group(aegis_core evidence "^src/evidence/")
aegis_unity_group(aegis_core matmul "^src/(sensors/matmul|sensors/product|preflight|replay)/")
aegis_unity_group(aegis_core attention "^src/sensors/(attention|scores)/")
aegis_unity_group(aegis_core ranks "^src/(ranks|sensors/(outlier|recompute|replica))/")
# The kernels that are built once for each instruction set stay apart, under their own flags.
aegis_unity_group(aegis_core cpu "^src/backend/cpu/")
set_source_files_properties(backend/cpu/matmul/passes.cpp backend/cpu/scores/passes.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Either folder defines the object library `aegis_cuda`.
if(AEGIS_CUDA)
  add_subdirectory(backend/cuda)
else()
  add_subdirectory(backend/no_cuda)
endif()
target_link_libraries(aegis_core PRIVATE aegis_cuda)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(aegis SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
add_library(aegis::aegis ALIAS aegis)
target_link_libraries(aegis PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,aegis_core>")
target_link_options(aegis PRIVATE LINKER:--no-undefined ${AEGIS_OWN_RUNTIMES})
# The installed headers keep to C++20, the newest standard that nvcc 13.0 reads.
target_compile_features(aegis PUBLIC cxx_std_20)
target_include_directories(aegis PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
