# Every dependency has a package on PyPI (pyproject.toml), so the Python environment is searched
# too. A build with CMake alone may take them from the system instead.
find_package(Python 3.10 COMPONENTS Interpreter QUIET)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE site_dirs)
  # A wheel's data files land three levels above site-packages.
  list(TRANSFORM site_dirs APPEND /../../.. OUTPUT_VARIABLE data_dirs)
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_path(AEGIS_JSON_INCLUDE nlohmann/json.hpp HINTS ${site_dirs}
          PATH_SUFFIXES nlohmann_json/include REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_path(AEGIS_DNNL_INCLUDE oneapi/dnnl/dnnl.hpp HINTS ${data_dirs} PATH_SUFFIXES include REQUIRED)
  find_library(AEGIS_DNNL_LIBRARY libdnnl.so.3 HINTS ${data_dirs} PATH_SUFFIXES lib REQUIRED)
endif()

if(AEGIS_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(AEGIS_CUDA ON)
  else()
    set(AEGIS_CUDA OFF)
    message(WARNING "nvcc was not found: this build will check the CPU alone, and no GPU.")
  endif()
endif()
if(AEGIS_CUDA)
  enable_language(CUDA)
  # nvcc may use an older GCC than the C++ sources do, whose runtime must not win at link time.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX /gcc/)
  find_package(CUDAToolkit 12.4 REQUIRED)
endif()
