# The simulator links the library's objects, and the linker sends these calls of theirs to its __wrap_ functions.
set(wrapped
    # process.c
    pthread_create pthread_join pthread_setname_np pthread_getspecific pthread_setspecific syscall sched_yield nanosleep
    # memory.c
    malloc calloc realloc reallocarray aligned_alloc posix_memalign strdup free
    memfd_create ftruncate fstat fcntl mmap mremap madvise munmap
    # files.c
    close poll ppoll epoll_create1 epoll_ctl epoll_wait eventfd eventfd_read eventfd_write
    # sockets.c
    socket bind listen connect accept4 shutdown getsockname getpeername send sendto sendmsg recv recvmsg
    setsockopt getsockopt ioctl
    # host.c
    clock_gettime getpid geteuid gethostname getifaddrs freeifaddrs randombytes_buf fopen access
    hwloc_topology_init hwloc_linux_read_path_as_cpumask
    # library.c and history.c
    waiter_pause peer_info_init log_message __assert_fail)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(simulator ${sources} $<TARGET_OBJECTS:tutti>)
target_include_directories(simulator PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# A wrapper has the parameters of the call that it replaces, and only the linker refers to it.
target_compile_options(simulator PRIVATE -UNDEBUG -Wno-missing-field-initializers -Wno-missing-prototypes
                                         -Wno-unused-parameter)
target_link_libraries(simulator PRIVATE $<TARGET_PROPERTY:tutti,LINK_LIBRARIES>)
target_link_options(simulator PRIVATE ${wrapped} LINKER:-z,now) # or each seed's process would bind the symbols anew

# Link-time optimization would see through --wrap, and ThreadSanitizer knows nothing of the coroutines. Those builds only
# list the simulator, for the linter.
if(NOT TUTTI_CHECKED OR TUTTI_SANITIZE STREQUAL thread)
  set_target_properties(simulator PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
