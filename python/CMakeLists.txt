find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED HINTS ${site_dirs} PATH_SUFFIXES nanobind/cmake)
find_path(AEGIS_DLPACK_INCLUDE dlpack/dlpack.h HINTS ${site_dirs} PATH_SUFFIXES tvm_ffi/include REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN aegis ${sources})
target_include_directories(_native SYSTEM PRIVATE ${AEGIS_DLPACK_INCLUDE})
target_link_libraries(_native PRIVATE aegis)
target_link_options(_native PRIVATE ${AEGIS_OWN_RUNTIMES})
aegis_unity_group(_native binding .)
# In a unity build, a macro gives each source's registration a name of its own.
set_target_properties(_native PROPERTIES UNITY_BUILD_UNIQUE_ID kBinding)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
install(TARGETS _native LIBRARY DESTINATION .)
