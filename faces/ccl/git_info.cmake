# Writes git_info.h: which commit of the folder SOURCE is being built.
function(ask_git variable)
  if(EXISTS ${SOURCE}/.git)
    execute_process(COMMAND git -C ${SOURCE} ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  if("${answer}" STREQUAL "")
    set(answer unknown)
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_git(branch rev-parse --abbrev-ref HEAD)
ask_git(commit rev-parse HEAD)
ask_git(time log -1 --no-show-signature --format=%ci)
file(CONFIGURE OUTPUT git_info.h ESCAPE_QUOTES CONTENT [[
#define GIT_BRANCH "@branch@"
#define GIT_COMMIT "@commit@"
#define GIT_TIME "@time@"
]])
