cmake_minimum_required(VERSION 4.4)
project(aegis VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "aegis needs GCC 16 or later; ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Name another in the variable CXX.")
endif()

option(AEGIS_TESTS "Build the C++ tests and benchmarks" OFF)
set(AEGIS_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
set(AEGIS_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# The newest that nvcc 13.0 reads. Targets that only link CUDA objects need it too.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")
if(AEGIS_SANITIZE)
  # Optimising instrumented code takes longer than it saves in the tests.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${AEGIS_SANITIZE};-fno-sanitize-recover=all>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${AEGIS_SANITIZE})
endif()

# A process that has loaded PyTorch may hold an older C++ runtime than the compiler's, so our shared
# objects carry private copies of that and of CUDA's.
set(AEGIS_OWN_RUNTIMES -static-libstdc++ LINKER:--exclude-libs,libstdc++.a:libcudart_static.a)

include(cmake/dependencies.cmake)
include(cmake/unity.cmake)
add_subdirectory(src)
include(cmake/install.cmake)
if(SKBUILD OR AEGIS_PYTHON)
  add_subdirectory(python)
endif()
if(AEGIS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
