# The extension of the package tutti_ccl. It uses Python's stable ABI, so one build serves 3.11 and later.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND OR TUTTI_SANITIZE)
  return()
endif()

add_library(native MODULE
  native/call.c native/comm.c native/module.c native/object.c native/request.c native/tensor.c native/tensor_call.c)
target_compile_definitions(native PRIVATE Py_LIMITED_API=0x030b0000)
target_compile_options(native PRIVATE -Wno-unused-parameter -Wno-missing-field-initializers)
target_link_libraries(native PRIVATE tutti Python::Module m)
set_target_properties(native PROPERTIES
  C_VISIBILITY_PRESET hidden
  PREFIX _
  SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  INSTALL_RPATH "$ORIGIN/lib")

# The package's folder is an install prefix, with the extension at its top.
if(SKBUILD)
  install(TARGETS native DESTINATION .)
endif()
