# What makes a prefix usable from outside, and the packages of one. No file here holds the prefix's path.
include(CMakePackageConfigHelpers)

# add_library_files(NAME TARGET FOLDER HEADERS DESCRIPTION): NAME.pc, and a line of TuttiConfig.cmake.
function(add_library_files name target folder headers description)
  set(cflags "")
  if(headers)
    set(cflags "-I\${prefix}/${headers}")
  endif()
  configure_file(library.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/${name}.pc @ONLY)
  get_target_property(abi ${target} SOVERSION)
  set(file lib${target}.so.${abi})
  string(REPLACE "tutti-" "" face ${name})
  set(imports "${imports}_tutti_import(${face} ${folder} ${file} ${headers})\n" PARENT_SCOPE)
endfunction()

# LD_PRELOAD takes no path with a space, so each face that is preloaded also has a name that no other library has.
foreach(library nccl/libnccl.so.2 mccl/libmccl.so.2 mpi/libmpi_abi.so.1 mpich/libmpi.so.12 openmpi/libmpi.so.40
                openmpi/libmpi_mpifh.so.40)
  cmake_path(GET library PARENT_PATH face)
  cmake_path(GET library FILENAME file)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti/${face})
  file(CREATE_LINK ${file} ${PROJECT_BINARY_DIR}/lib/tutti/${face}/tutti-${file} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/lib/tutti/${face}/tutti-${file} DESTINATION lib/tutti/${face})
endforeach()

add_library_files(tutti tutti lib include "${PROJECT_DESCRIPTION}")
add_library_files(tutti-nccl nccl lib/tutti/nccl include/tutti/nccl "NCCL's interface, on Tutti")
add_library_files(tutti-mccl mccl lib/tutti/mccl include/tutti/mccl "MCCL's interface, on Tutti")
add_library_files(tutti-mpi mpi_abi lib/tutti/mpi include/tutti/mpi "MPI with the standard ABI, on Tutti")
add_library_files(tutti-mpich mpi lib/tutti/mpich "" "MPI on Tutti, for objects compiled with MPICH's header")
configure_file(TuttiConfig.cmake.in ${PROJECT_BINARY_DIR}/lib/cmake/Tutti/TuttiConfig.cmake @ONLY)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/lib/cmake/Tutti/TuttiConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/cmake ${PROJECT_BINARY_DIR}/lib/pkgconfig DESTINATION lib)

configure_file(completion.sh ${PROJECT_BINARY_DIR}/share/bash-completion/completions/tutti COPYONLY)
install(DIRECTORY ${PROJECT_BINARY_DIR}/share DESTINATION .)

if(NOT CMAKE_CROSSCOMPILING AND NOT TUTTI_SANITIZE)
  find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
  set(page ${PROJECT_BINARY_DIR}/share/man/man1/tutti.1)
  add_custom_command(OUTPUT ${page}
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/pages.py man $<TARGET_FILE:tutti_cli> ${page}
    DEPENDS pages.py tutti_cli)
  add_custom_target(man_page ALL DEPENDS ${page})
  # Only on request: they write to the source.
  foreach(name settings mpirun)
    add_custom_target(${name}_page
      COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/pages.py ${name} $<TARGET_FILE:tutti_cli>
              ${PROJECT_SOURCE_DIR}/docs/${name}.md)
  endforeach()
endif()

if(SKBUILD)
  install(SCRIPT replace_links.cmake)
  return()
endif()

set(CPACK_GENERATOR TXZ DEB)
set(CPACK_PACKAGE_NAME tutti)
set(CPACK_PACKAGE_CONTACT "Tutti's maintainers")
set(CPACK_PACKAGE_FILE_NAME tutti-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_SOURCE_DIR}/formats.cmake)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_ARCHIVE_FILE_EXTENSION .txz)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Allreduce and its kin for AI training and HPC, behind the interfaces of NCCL,
MCCL and MPI. It has the libraries, their headers, and the tutti command.")
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libdw1)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libpmix2, libfabric1, libucx0")
install(PROGRAMS install.sh DESTINATION . COMPONENT installer EXCLUDE_FROM_ALL)
include(CPack)
