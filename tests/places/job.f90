! As job.c: rank 2 is late, or passes another count.
module training
  use mpi_f08
  implicit none
contains
  subroutine sum_loss(count)
    integer, intent(in) :: count
    real :: values(8) = 0
    if (count == 3) then
      call MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_REAL, MPI_SUM, MPI_COMM_WORLD) ! sums metrics
      print *, values(1)
    else
      call MPI_Allreduce(MPI_IN_PLACE, values, 8, MPI_REAL, MPI_SUM, MPI_COMM_WORLD) ! sums loss
      print *, values(2), values(3)
    end if
  end subroutine
end module

program job
  use training
  implicit none
  integer :: rank
  character(16) :: scene
  call get_command_argument(1, scene)
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  if (rank == 2 .and. scene == "sleeps") call sleep(1000) ! sleeps
  call sum_loss(merge(3, 8, rank == 2))
end program
