# Configure with -DBUILD_TESTING=ON. Test programs go to tests/ in the build folder, apart from what is installed.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

# Each of these registers its own CTest tests.
file(GLOB units CONFIGURE_DEPENDS unit/*.cmake)
foreach(unit ${units})
  include(${unit})
endforeach()
