find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
file(GLOB tables table/*.*)
set(sources
  alloc.c arithmetic.c attribute.c cancel.c collective.c collective_request.c comm.c comm_create.c connection.c data.c
  datatype.c datatype_create.c detached.c device.c environment.c errhandler.c error.c error_code.c external32.c grequest.c group.c hardware.c info.c
  init.c intercomm.c members.c memory.c object.c op.c pack.c partitioned.c predefined_attributes.c predefined_datatypes.c process.c
  pt2pt.c recovery.c request.c request_array.c session.c short_send.c slice.c status.c thread.c watcher.c
  dynamic/command.c dynamic/join.c dynamic/names.c dynamic/port.c dynamic/spawn.c dynamic/spawned_job.c
  file/access.c file/batch.c file/cache.c file/datarep.c file/file.c file/hints.c file/independent.c file/lock.c
  file/lustre.c file/pointer.c file/storage.c file/system_error.c file/two_phase.c file/view.c file/worker.c
  tool/category.c tool/cvar.c tool/pvar.c tool/tool.c
  topology/cart.c topology/dims.c topology/graph.c topology/topology.c
  window/am.c window/dynamic.c window/epoch.c window/operation.c window/server.c window/window.c)

# generate(ABI [FILE...]) makes the C binding, and those other files, in a folder named after the ABI.
function(generate abi)
  set(files entries.c handles.c implementations.h mpi.h mpi-ext.h mpii.h mpi-coverage.md ${ARGN})
  list(TRANSFORM files PREPEND ${CMAKE_CURRENT_BINARY_DIR}/${abi}/)
  add_custom_command(OUTPUT ${files}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/table/generate.py ${abi} ${CMAKE_CURRENT_BINARY_DIR}/${abi}
    DEPENDS ${tables})
  set_source_files_properties(${files} PROPERTIES COMPILE_OPTIONS "-Wno-unused-parameter;-Wno-missing-prototypes;-g1")
endfunction()

add_custom_target(mpi_libraries)

# Each ABI has a folder of its own, so that installing Tutti never shadows another MPI.
function(place target folder version)
  target_include_directories(${target} PRIVATE .)
  target_compile_options(${target} PRIVATE -fno-plt -Wno-missing-field-initializers)
  set_target_properties(${target} PROPERTIES
    SOVERSION ${version}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/${folder}
    BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(mpi_libraries ${target})
  install(TARGETS ${target} DESTINATION lib/tutti/${folder})
endfunction()

# add_mpi(TARGET ABI FOLDER VERSION [SOURCE...])
function(add_mpi target abi folder version)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${abi})
  add_library(${target} SHARED ${sources} ${generated}/entries.c ${generated}/handles.c ${ARGN})
  target_include_directories(${target} PUBLIC ${generated})
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  if(NOT TUTTI_CHECKED AND CMAKE_C_COMPILER_ID STREQUAL GNU) # for SHORT_PATH
    set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
    target_link_options(${target} PRIVATE -flto-partition=one) # an alias must be assembled with its target
  endif()
  target_link_libraries(${target} PRIVATE tutti Threads::Threads m ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${target} PROPERTIES
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    INSTALL_RPATH "$ORIGIN/../..")
  place(${target} ${folder} ${version})
endfunction()

# A library that needs the target MPI. It needs the engine too, by which libtutti-preload.so knows it for Tutti's.
function(link_companion target mpi)
  target_link_libraries(${target} PRIVATE ${mpi} tutti)
  target_link_options(${target} PRIVATE LINKER:--no-as-needed)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../..")
endfunction()

# add_fortran(TARGET MPI ABI FOLDER VERSION [SOURCE...]) is the library that Fortran calls.
function(add_fortran target mpi abi folder version)
  add_library(${target} SHARED
    fortran/arguments.c fortran/callbacks.c ${CMAKE_CURRENT_BINARY_DIR}/${abi}/fortran_entries.c ${ARGN})
  link_companion(${target} ${mpi})
  place(${target} ${folder} ${version})
endfunction()

generate(standard fortran_entries.c modules.f90 mpif.h mpif-ext.h trampoline_entries.c)
add_mpi(mpi_abi standard mpi 1 fortran/predefined.c)
set(headers ${PROJECT_BINARY_DIR}/include/tutti/mpi)
file(MAKE_DIRECTORY ${headers})
add_custom_command(TARGET mpi_abi POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy_if_different standard/mpi.h standard/mpi-ext.h ${headers})
install(FILES ${headers}/mpi.h ${headers}/mpi-ext.h DESTINATION include/tutti/mpi)

# What MPItrampoline loads. It opens mpi_abi at run time, so the face is not compiled again.
add_library(tutti_trampoline SHARED trampoline/load.c trampoline/status.c trampoline/xla.c
  ${CMAKE_CURRENT_BINARY_DIR}/standard/trampoline_entries.c)
target_include_directories(tutti_trampoline PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/standard ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tutti_trampoline PRIVATE STANDARD_LIBRARY="$<TARGET_SONAME_FILE_NAME:mpi_abi>")
target_link_libraries(tutti_trampoline PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(tutti_trampoline mpi_abi)
place(tutti_trampoline mpi 2)

# Debian's programs ask for this library by the second name.
generate(mpich)
add_mpi(mpi mpich mpich 12 abi/mpich.c)
add_custom_command(TARGET mpi POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libmpi.so.12 $<TARGET_FILE_DIR:mpi>/libmpich.so.12)
install(FILES $<TARGET_FILE_DIR:mpi>/libmpich.so.12 DESTINATION lib/tutti/mpich)
add_library(mpich_soname MODULE abi/libmpich.c)
link_companion(mpich_soname mpi)
target_link_options(mpich_soname PRIVATE LINKER:-soname,libmpich.so.12)
set_target_properties(mpich_soname PROPERTIES PREFIX tutti- OUTPUT_NAME libmpich SUFFIX .so.12)
place(mpich_soname mpich 12)

# Open MPI's own libmpi_mpifh reads its structs, so it cannot stay as its other companions do.
generate(openmpi fortran_entries.c)
add_mpi(openmpi openmpi openmpi 40 abi/openmpi.c fortran/predefined.c)
set_target_properties(openmpi PROPERTIES OUTPUT_NAME mpi)
add_fortran(mpi_mpifh openmpi openmpi openmpi 40)

# The modules are gfortran's, and the C behind them needs the header that describes that compiler's descriptors.
find_program(TUTTI_GFORTRAN gfortran DOC "Builds MPI's Fortran modules. Without it they are left out.")
set(wrappers mpicc mpicxx)
set(usual_names ${wrappers})
if(TUTTI_GFORTRAN)
  execute_process(COMMAND ${TUTTI_GFORTRAN} -print-file-name=include
    OUTPUT_VARIABLE gfortran_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_custom_command(OUTPUT modules.o
    COMMAND ${TUTTI_GFORTRAN} -O2 -fPIC -J${headers} -c standard/modules.f90 -o modules.o
    COMMAND ${CMAKE_COMMAND} -E copy_if_different standard/mpif.h standard/mpif-ext.h ${headers}
    DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/standard/modules.f90)
  add_fortran(tutti_fortran mpi_abi standard mpi 1 fortran/sections.c modules.o)
  target_compile_options(tutti_fortran PRIVATE -idirafter${gfortran_headers})
  foreach(file mpif.h mpif-ext.h mpi.mod mpi_ext.mod mpi_f08.mod mpi_f08_ext.mod tutti_mpi_types.mod)
    install(FILES ${headers}/${file} DESTINATION include/tutti/mpi)
  endforeach()
  list(APPEND wrappers mpifort)
  list(APPEND usual_names mpifort mpif90 mpif77)
endif()

# The wrappers and the launcher look at the name that they are called by.
configure_file(mpicc ${PROJECT_BINARY_DIR}/bin/tutti-mpicc COPYONLY)
foreach(name ${wrappers})
  if(NOT name STREQUAL mpicc)
    file(CREATE_LINK tutti-mpicc ${PROJECT_BINARY_DIR}/bin/tutti-${name} SYMBOLIC)
  endif()
  install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/tutti-${name} DESTINATION bin)
endforeach()
set(usual_folder ${PROJECT_BINARY_DIR}/lib/tutti/mpi/bin)
file(MAKE_DIRECTORY ${usual_folder})
foreach(name ${usual_names})
  file(CREATE_LINK ../../../../bin/tutti-mpicc ${usual_folder}/${name} SYMBOLIC)
endforeach()
foreach(name mpirun mpiexec)
  file(CREATE_LINK ../../../../bin/tutti ${usual_folder}/${name} SYMBOLIC)
endforeach()
install(DIRECTORY ${usual_folder} DESTINATION lib/tutti/mpi)
