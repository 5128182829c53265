if(NOT TARGET tutti)
  return()
endif()
# In folders of its own, so that installing Tutti never shadows another MPI.
add_library(mpi_abi SHARED collectives.c handles.c messages.c world.c)
configure_file(mpi.h ${PROJECT_BINARY_DIR}/include/tutti/mpi/mpi.h COPYONLY)
target_include_directories(mpi_abi INTERFACE .)
target_compile_options(mpi_abi PRIVATE -fno-plt)
target_link_libraries(mpi_abi PRIVATE tutti)
target_link_options(mpi_abi PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(mpi_abi PROPERTIES
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/mpi
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  INSTALL_RPATH "$ORIGIN/../.."
  BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS mpi_abi DESTINATION lib/tutti/mpi)
install(FILES mpi.h DESTINATION include/tutti/mpi)
