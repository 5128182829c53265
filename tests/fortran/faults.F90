! The last rank dies, and the others recover. With EXT, the extensions come from where Open MPI has them. With MPICH,
! only those are used that MPICH's own Fortran library has.
program faults
#if defined(F08)
  use mpi_f08
#ifdef EXT
  use mpi_f08_ext
#endif
#define HANDLE(kind) type(kind)
#else
#if defined(MPI)
  use mpi
#ifdef EXT
  use mpi_ext
#endif
#endif
#define HANDLE(kind) integer
#endif
  implicit none
#ifdef MPIF
  include 'mpif.h'
#ifdef EXT
  include 'mpif-ext.h'
#endif
#endif
#ifdef MPICH
  integer, parameter :: MPIX_ERR_PROC_FAILED = 101, MPIX_ERR_REVOKED = 103
#endif
  HANDLE(MPI_Comm) :: survivors
  HANDLE(MPI_Group) :: dead
  HANDLE(MPI_Request) :: request
  integer :: rank, ranks, count, error
  integer, asynchronous :: flag
  logical :: is_revoked

  call MPI_Init(error)
  call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN, error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  if (rank == ranks - 1) call kill(getpid(), 9)

  call MPI_Barrier(MPI_COMM_WORLD, error)
  call check(error == MPIX_ERR_PROC_FAILED, 'barrier')
  call MPIX_Comm_failure_ack(MPI_COMM_WORLD, error)
  call MPIX_Comm_failure_get_acked(MPI_COMM_WORLD, dead, error)
  call MPI_Group_size(dead, count, error)
  call check(count == 1, 'failure_get_acked')
  flag = merge(6, 3, rank == 0)
  call MPIX_Comm_agree(MPI_COMM_WORLD, flag, error)
  call check(error == MPI_SUCCESS, 'agree')
#ifndef MPICH
  call check(flag == 2, 'the flag of agree') ! MPICH's Fortran library never passes the flag in to C
#endif
  call MPIX_Comm_revoke(MPI_COMM_WORLD, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call check(error == MPIX_ERR_REVOKED, 'revoke')
  call MPIX_Comm_shrink(MPI_COMM_WORLD, survivors, error)
  call check_survivors('shrink')

#ifndef MPICH
  call MPIX_Comm_is_revoked(MPI_COMM_WORLD, is_revoked, error)
  call check(is_revoked, 'is_revoked')
  call MPIX_Comm_get_failed(MPI_COMM_WORLD, dead, error)
  call MPI_Group_size(dead, count, error)
  call check(count == 1, 'get_failed')
  call MPIX_Comm_ack_failed(MPI_COMM_WORLD, ranks, count, error)
  call check(count == 1, 'ack_failed')
  flag = merge(12, 5, rank == 0)
  call MPIX_Comm_iagree(MPI_COMM_WORLD, flag, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call check(error == MPI_SUCCESS .and. flag == 4, 'iagree')
  call MPIX_Comm_ishrink(MPI_COMM_WORLD, survivors, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call check_survivors('ishrink')
#endif
  call MPI_Finalize(error)
  call check(error == MPI_SUCCESS, 'finalize')
  print '(a)', 'ok'

contains

  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(len=*), intent(in) :: what
    if (.not. holds) error stop what
  end subroutine

  subroutine check_survivors(what)
    character(len=*), intent(in) :: what
    call MPI_Allreduce(1, count, 1, MPI_INTEGER, MPI_SUM, survivors, error)
    call check(error == MPI_SUCCESS .and. count == ranks - 1, what)
  end subroutine
end program
