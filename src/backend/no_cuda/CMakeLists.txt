file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(aegis_cuda OBJECT ${sources})
target_link_libraries(aegis_cuda PRIVATE aegis_internal)
aegis_unity_group(aegis_cuda no_cuda .)
