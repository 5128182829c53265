find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
file(GLOB tables table/*)
set(sources
  arithmetic.c attribute.c backlog.c collective.c comm.c constructors.c datatype.c derive.c device.c direct.c error.c
  error_code.c exchange.c external.c generalized.c group.c info.c intercomm.c memory.c message.c object.c op.c pack.c
  predefined.c process.c request.c session.c slice.c status.c tree.c
  file/access.c file/file.c file/hints.c file/independent.c file/representation.c file/storage.c file/two_phase.c
  file/view.c file/worker.c
  topology/graph.c topology/grid.c topology/topology.c
  window/dynamic.c window/epoch.c window/operation.c window/order.c window/server.c window/window.c)

# Each library has a folder of its own, so that installing Tutti never shadows another MPI.
function(add_mpi target abi folder version)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${abi})
  add_custom_command(
    OUTPUT ${generated}/entries.c ${generated}/implementations.h ${generated}/mpi.h ${generated}/mpi-coverage.md
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/table/generate.py ${abi} ${generated}
    DEPENDS ${tables})
  add_library(${target} SHARED ${sources} ${generated}/entries.c ${ARGN})
  set_source_files_properties(${generated}/entries.c PROPERTIES COMPILE_OPTIONS "-Wno-unused-parameter;-g1")
  target_include_directories(${target} PUBLIC ${generated} PRIVATE .)
  target_compile_options(${target} PRIVATE -fno-plt -fno-semantic-interposition -Wno-missing-field-initializers)
  target_link_libraries(${target} PRIVATE tutti Threads::Threads m)
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${target} PROPERTIES
    SOVERSION ${version}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/${folder}
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    INSTALL_RPATH "$ORIGIN/../.."
    BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${target} DESTINATION lib/tutti/${folder})
endfunction()

add_mpi(mpi_abi standard mpi 1)
add_custom_command(TARGET mpi_abi POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy_if_different standard/mpi.h ${PROJECT_BINARY_DIR}/include/tutti/mpi/mpi.h)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/standard/mpi.h DESTINATION include/tutti/mpi)

# Debian's programs ask for this library by the second name.
add_mpi(mpi mpich mpich 12 mpich.c)
add_custom_command(TARGET mpi POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libmpi.so.12 $<TARGET_FILE_DIR:mpi>/libmpich.so.12)
install(FILES $<TARGET_FILE_DIR:mpi>/libmpich.so.12 DESTINATION lib/tutti/mpich)

# The wrappers and the launcher look at the name that they are called by.
configure_file(mpicc ${PROJECT_BINARY_DIR}/bin/tutti-mpicc COPYONLY)
file(CREATE_LINK tutti-mpicc ${PROJECT_BINARY_DIR}/bin/tutti-mpicxx SYMBOLIC)
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/tutti-mpicc ${PROJECT_BINARY_DIR}/bin/tutti-mpicxx DESTINATION bin)
set(usual_names ${PROJECT_BINARY_DIR}/lib/tutti/mpi/bin)
file(MAKE_DIRECTORY ${usual_names})
foreach(name mpicc mpicxx)
  file(CREATE_LINK ../../../../bin/tutti-${name} ${usual_names}/${name} SYMBOLIC)
endforeach()
foreach(name mpirun mpiexec)
  file(CREATE_LINK ../../../../bin/tutti ${usual_names}/${name} SYMBOLIC)
endforeach()
install(DIRECTORY ${usual_names} DESTINATION lib/tutti/mpi)
