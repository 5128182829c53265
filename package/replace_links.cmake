# A wheel cannot hold a symbolic link, and gets a copy in its place. Two kinds of link need something else.
file(GLOB_RECURSE paths "${CMAKE_INSTALL_PREFIX}/*")
foreach(path IN LISTS paths)
  if(NOT IS_SYMLINK "${path}")
    continue()
  endif()
  file(READ_SYMLINK "${path}" target)
  if(path MATCHES "\\.so$") # only the linker reads these, and a copy would be a second library
    file(REMOVE "${path}")
    file(WRITE "${path}" "INPUT(${target})\n")
  elseif(target MATCHES "(^|/)tutti$") # the command dispatches on its name, and finds the libraries by its path
    file(REMOVE "${path}")
    file(WRITE "${path}" "#!/bin/bash\nexec -a \"$0\" \"$(dirname \"$(readlink -f \"$0\")\")/${target}\" \"$@\"\n")
    file(CHMOD "${path}" PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
                                     WORLD_EXECUTE)
  endif()
endforeach()
