find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(aegis_tests ${sources})
target_link_libraries(aegis_tests PRIVATE aegis_core GTest::gtest_main)
aegis_unity_group(aegis_tests tests .)
gtest_discover_tests(aegis_tests DISCOVERY_MODE PRE_TEST)

add_subdirectory(cuda)
