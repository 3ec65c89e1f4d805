cmake_minimum_required(VERSION 4.4)
project(aegis_example LANGUAGES CXX)

find_package(aegis 0.1 REQUIRED)
add_executable(checked_matmul checked_matmul.cpp)
target_link_libraries(checked_matmul PRIVATE aegis::aegis)
