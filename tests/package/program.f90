! The same in Fortran.
program allreduce
  use mpi_f08
  integer :: total = 1
  call MPI_Init()
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
  print '(i0)', total
  call MPI_Finalize()
end program
