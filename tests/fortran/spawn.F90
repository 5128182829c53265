! Spawns itself in both ways, and is connected to by name. Compile with one of -DMPIF, -DMPI and -DF08.
program spawn
#if defined(F08)
  use mpi_f08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif
#ifdef MPI
  use mpi
#endif
  implicit none
#ifdef MPIF
  include 'mpif.h'
#endif
  HANDLE(MPI_Comm) :: parent, children, other
  HANDLE(MPI_Info) :: infos(2)
  character(len=500) :: self(2)
  character(len=8) :: argv(3), argvs(2, 3), word
  character(len=MPI_MAX_PORT_NAME) :: port
  integer :: ierr, rank, codes(3), i

  call MPI_Init(ierr)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierr)
  call MPI_Comm_get_parent(parent, ierr)
  if (parent /= MPI_COMM_NULL) then
    write (*, '(a, i0)', advance='no') 'child ', rank
    do i = 1, command_argument_count()
      call get_command_argument(i, word)
      write (*, '(3a)', advance='no') ' <', trim(word), '>'
    end do
    write (*, '(a)') ''
    call MPI_Lookup_name('fortran', MPI_INFO_NULL, port, ierr)
    call MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, other, ierr)
    call MPI_Comm_disconnect(other, ierr)
    call MPI_Comm_disconnect(parent, ierr)
  else
    call get_command_argument(0, self(1))
    self(2) = self(1)
    infos = MPI_INFO_NULL
    argv = [character(len=8) :: ' a b ', 'c', ' ']
    argvs(1, :) = [character(len=8) :: 'd', ' ', 'unread']
    argvs(2, :) = [character(len=8) :: 'e', 'f', ' ']
    if (rank == 0) call MPI_Open_port(MPI_INFO_NULL, port, ierr)
    if (rank == 0) call MPI_Publish_name(' fortran ', MPI_INFO_NULL, port, ierr)
    codes = -1
    call MPI_Comm_spawn(self(1), argv, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, children, MPI_ERRCODES_IGNORE, ierr)
    call serve()
    call MPI_Comm_spawn(self(1), MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, children, codes, ierr)
    if (any(codes /= [0, -1, -1])) error stop 'codes'
    call serve()
    call MPI_Comm_spawn_multiple(2, self, argvs, [1, 2], infos, 0, MPI_COMM_WORLD, children, codes, ierr)
    if (any(codes /= 0)) error stop 'codes'
    call serve()
    call MPI_Comm_spawn_multiple(2, self, MPI_ARGVS_NULL, [1, 1], infos, 0, MPI_COMM_WORLD, children, codes, ierr)
    call serve()
    if (rank == 0) call MPI_Unpublish_name('fortran', MPI_INFO_NULL, port, ierr)
    if (rank == 0) call MPI_Close_port(port, ierr)
  end if
  call MPI_Finalize(ierr)

contains

  subroutine serve()
    call MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, other, ierr)
    call MPI_Comm_disconnect(other, ierr)
    call MPI_Comm_disconnect(children, ierr)
  end subroutine
end program
