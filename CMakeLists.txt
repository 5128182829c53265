cmake_minimum_required(VERSION 3.21)

file(STRINGS include/tutti.h version REGEX "^#define TUTTI_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(Tutti VERSION ${version} DESCRIPTION "Collective communication library" LANGUAGES C)

option(BUILD_TESTING "Build the test programs, which need the packages listed in setup.sh" OFF)
option(TUTTI_CHECKED "Build for tests: with assertions, without link-time optimization, and CUDA kernels as PTX only" OFF)
set(TUTTI_SANITIZE "" CACHE STRING "What to pass to -fsanitize=. It implies TUTTI_CHECKED")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2)
if(TUTTI_SANITIZE)
  add_compile_options(-fsanitize=${TUTTI_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TUTTI_SANITIZE})
  set(TUTTI_CHECKED ON)
endif()
if(TUTTI_CHECKED)
  add_compile_options(-UNDEBUG)
  set(CMAKE_LINK_DEPENDS_NO_SHARED ON) # a change in libtutti relinks only libtutti
endif()

# The build folder has the layout of an install prefix.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
configure_file(include/tutti.h include/tutti.h COPYONLY)
install(FILES include/tutti.h DESTINATION include)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)

foreach(folder src cli faces/ccl faces/mpi faces/profiler python examples bench package)
  add_subdirectory(${folder})
endforeach()

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
