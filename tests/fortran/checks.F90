! What a Fortran program needs of MPI, in the style that -DMPIF, -DMPI or -DF08 chooses. It prints "ok" on rank 0.
! -DOURS adds what only Tutti's modules promise, and -DPARTITIONS what came with MPI 4.

! MPICH 4.0's own binding adds 1 to an index that is MPI_UNDEFINED, and in mpi_f08 to none at all.
#if defined(MPICH_4_0) && defined(F08)
#define FIRST_INDEX 0
#else
#define FIRST_INDEX 1
#endif

#ifdef F08
#define HANDLE(kind) type(kind)
#define STATUS_TYPE type(MPI_Status)
#define STATUSES_TYPE(n) type(MPI_Status), dimension(n)
#define FIELD(status, name) status%name
#define NUMBER(handle) handle%MPI_VAL
#else
#define HANDLE(kind) integer
#define STATUS_TYPE integer, dimension(MPI_STATUS_SIZE)
#define STATUSES_TYPE(n) integer, dimension(MPI_STATUS_SIZE, n)
#define FIELD(status, name) status(name)
#define NUMBER(handle) handle
#endif
#define CHECK(condition) call check(condition, __LINE__)

module checks
#ifdef F08
  use mpi_f08
#endif
#ifdef MPI
  use mpi
#endif
  use, intrinsic :: iso_c_binding
  implicit none
#ifdef MPIF
  include 'mpif.h'
#endif
  integer :: rank, ranks, next, previous, ierr
  integer :: deletions = 0, handled = 0, frees = 0

contains

  subroutine check(condition, line)
    logical, intent(in) :: condition
    integer, intent(in) :: line
    if (condition .and. ierr == MPI_SUCCESS) return
    print '(a, i0, a, i0, a, i0)', 'rank ', rank, ': line ', line, ' is false, or ierr is not 0: ', ierr
    call MPI_Abort(MPI_COMM_WORLD, 1, ierr)
  end subroutine

  subroutine sentinels()
    integer :: total, indegree, outdegree
    integer, volatile :: far
    integer(MPI_ADDRESS_KIND) :: address(1)
    logical :: weighted
    HANDLE(MPI_Datatype) :: absolute
    HANDLE(MPI_Comm) :: graph
    total = rank + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierr)
    CHECK(total == ranks * (ranks + 1) / 2)

    far = 40 + rank
    call MPI_Get_address(far, address(1), ierr)
    call MPI_Type_create_hindexed(1, [1], address, MPI_INTEGER, absolute, ierr)
    call MPI_Type_commit(absolute, ierr)
    call MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, MPI_COMM_WORLD, ierr)
    call MPI_Type_free(absolute, ierr)
    CHECK(far == 40 .and. absolute == MPI_DATATYPE_NULL)

    call MPI_Sendrecv(rank, 1, MPI_INTEGER, next, 7, total, 1, MPI_INTEGER, previous, 7, MPI_COMM_WORLD, &
                      MPI_STATUS_IGNORE, ierr)
    CHECK(total == previous .and. FIELD(MPI_STATUS_IGNORE, MPI_TAG) /= 7)

    call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [previous], MPI_UNWEIGHTED, 1, [next], MPI_UNWEIGHTED, &
                                        MPI_INFO_NULL, .false., graph, ierr)
    call MPI_Dist_graph_neighbors_count(graph, indegree, outdegree, weighted, ierr)
    CHECK(indegree == 1 .and. .not. weighted)
    call MPI_Comm_free(graph, ierr)
  end subroutine

  subroutine strings()
    character(len=MPI_MAX_LIBRARY_VERSION_STRING) :: version
    character(len=MPI_MAX_OBJECT_NAME) :: name
    character(len=MPI_MAX_INFO_KEY) :: key
    character(len=8) :: value
    integer :: length
    logical :: found
    HANDLE(MPI_Info) :: info
    call MPI_Get_library_version(version, length, ierr)
    CHECK(version(1:5) == 'Tutti' .and. len_trim(version) == length)
    call MPI_Comm_set_name(MPI_COMM_SELF, 'a name   ', ierr)
    call MPI_Comm_get_name(MPI_COMM_SELF, name, length, ierr)
    CHECK(name == 'a name' .and. length == 6)

    call MPI_Info_create(info, ierr)
    call MPI_Info_set(info, '  key ', ' a b  ', ierr)
    call MPI_Info_get_nthkey(info, 0, key, ierr)
    call MPI_Info_get(info, 'key', len(value), value, found, ierr)
    CHECK(key == 'key' .and. found .and. value == 'a b')
    call MPI_Info_get(info, 'other', len(value), value, found, ierr)
    CHECK(.not. found)
    call MPI_Info_free(info, ierr)
  end subroutine

  subroutine logicals()
    integer :: dims(2), coords(2)
    logical :: periods(2), anyone
    HANDLE(MPI_Comm) :: grid
    call MPI_Cart_create(MPI_COMM_WORLD, 2, [ranks, 1], [.true., .false.], .false., grid, ierr)
    call MPI_Cart_get(grid, 2, dims, periods, coords, ierr)
    CHECK(all(periods .eqv. [.true., .false.]) .and. coords(1) == rank)
    call MPI_Allreduce(rank == 0, anyone, 1, MPI_LOGICAL, MPI_LOR, grid, ierr)
    CHECK(anyone .eqv. .true.)
    call MPI_Comm_free(grid, ierr)
  end subroutine

  subroutine arrays_of_handles()
    integer, parameter :: many = 100
    integer, asynchronous :: got(many), sent(many)
    integer :: i, count, index, indices(2), out(ranks), in(ranks)
    HANDLE(MPI_Request) :: requests(2 * many)
    HANDLE(MPI_Datatype) :: types(ranks), pair, parts(2)
    STATUSES_TYPE(2 * many) :: statuses
    STATUS_TYPE :: status
    integer(MPI_ADDRESS_KIND) :: places(2)
    do i = 1, many
      sent(i) = i + rank
      call MPI_Irecv(got(i), 1, MPI_INTEGER, previous, i, MPI_COMM_WORLD, requests(i), ierr)
      call MPI_Isend(sent(i), 1, MPI_INTEGER, next, i, MPI_COMM_WORLD, requests(many + i), ierr)
    end do
    call MPI_Waitall(2 * many, requests, statuses, ierr)
    CHECK(all(got == sent - rank + previous) .and. requests(2 * many) == MPI_REQUEST_NULL)
#ifdef F08
    CHECK(statuses(many)%MPI_TAG == many)
#else
    CHECK(statuses(MPI_TAG, many) == many)
#endif

    call MPI_Irecv(got, 3, MPI_INTEGER, previous, 5, MPI_COMM_WORLD, requests(2), ierr)
    call MPI_Send(sent, 2, MPI_INTEGER, next, 5, MPI_COMM_WORLD, ierr)
    call MPI_Waitany(2, requests, index, status, ierr)
    call MPI_Get_count(status, MPI_INTEGER, count, ierr)
    CHECK(index == 1 + FIRST_INDEX .and. count == 2 .and. FIELD(status, MPI_SOURCE) == previous)
#ifndef MPICH_4_0
    call MPI_Waitany(2, requests, index, status, ierr)
    CHECK(index == MPI_UNDEFINED)
#endif
    call MPI_Ibarrier(MPI_COMM_WORLD, requests(2), ierr)
    call MPI_Waitsome(2, requests, count, indices, MPI_STATUSES_IGNORE, ierr)
    CHECK(count == 1 .and. indices(1) == 1 + FIRST_INDEX)

    types = MPI_INTEGER
    out = rank
    call MPI_Alltoallw(out, [(1, i=1, ranks)], [(4 * i, i=0, ranks - 1)], types, &
                       in, [(1, i=1, ranks)], [(4 * i, i=0, ranks - 1)], types, MPI_COMM_WORLD, ierr)
    CHECK(all(in == [(i, i=0, ranks - 1)]))

    places = [0, 8]
    call MPI_Type_create_struct(2, [1, 1], places, [MPI_INTEGER, MPI_DOUBLE_PRECISION], pair, ierr)
    call MPI_Type_get_contents(pair, 3, 2, 2, got, places, parts, ierr)
    CHECK(parts(1) == MPI_INTEGER .and. parts(2) == MPI_DOUBLE_PRECISION)
    call MPI_Type_free(pair, ierr)
  end subroutine

  ! Not commutative: it appends a digit.
#ifdef F08
  subroutine append(left_address, right_address, length, datatype)
    type(c_ptr), value :: left_address, right_address
    integer, pointer :: left(:), right(:)
#else
  subroutine append(left, right, length, datatype)
    integer :: left(*), right(*)
#endif
    integer :: length
    HANDLE(MPI_Datatype) :: datatype
#ifdef F08
    call c_f_pointer(left_address, left, [length])
    call c_f_pointer(right_address, right, [length])
#endif
    CHECK(datatype == MPI_INTEGER .and. length == 1)
    right(1) = left(1) * 10**(1 + int(log10(real(right(1))))) + right(1)
  end subroutine

  subroutine note_error(comm, code)
    HANDLE(MPI_Comm) :: comm
    integer :: code, ignored
    if (comm == MPI_COMM_SELF) call MPI_Error_class(code, handled, ignored)
  end subroutine

  subroutine query(state, status, error)
    integer(MPI_ADDRESS_KIND) :: state
    STATUS_TYPE :: status
    integer :: error
    call MPI_Status_set_elements(status, MPI_INTEGER, int(state), error)
    call MPI_Status_set_cancelled(status, .false., error)
  end subroutine

  subroutine release(state, error)
    integer(MPI_ADDRESS_KIND) :: state
    integer :: error
    frees = frees + int(state)
    error = MPI_SUCCESS
  end subroutine

  subroutine cancel(state, complete, error)
    integer(MPI_ADDRESS_KIND) :: state
    logical :: complete
    integer :: error
    if (.not. complete) frees = frees + 100
    error = MPI_SUCCESS
  end subroutine

  subroutine callbacks()
    integer :: digits, i, error, count
    integer(MPI_ADDRESS_KIND), save :: state = 3
    HANDLE(MPI_Op) :: op
    HANDLE(MPI_Errhandler) :: handler
    HANDLE(MPI_Request) :: request
    STATUS_TYPE :: status
    call MPI_Op_create(append, .false., op, ierr)
    call MPI_Allreduce(rank + 1, digits, 1, MPI_INTEGER, op, MPI_COMM_WORLD, ierr)
    CHECK(digits == sum([(i * 10**(ranks - i), i=1, ranks)]))
    call MPI_Op_free(op, ierr)

    call MPI_Comm_create_errhandler(note_error, handler, ierr)
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, handler, ierr)
    call MPI_Errhandler_free(handler, ierr)
    call MPI_Send(i, 1, MPI_INTEGER, 5, 0, MPI_COMM_SELF, error)
    CHECK(handled == MPI_ERR_RANK .and. error /= MPI_SUCCESS)

    call MPI_Grequest_start(query, release, cancel, state, request, ierr)
    call MPI_Cancel(request, ierr)
    call MPI_Grequest_complete(request, ierr)
    call MPI_Wait(request, status, ierr)
    call MPI_Get_count(status, MPI_INTEGER, count, ierr)
    CHECK(count == 3 .and. frees == 103)
  end subroutine

  subroutine cancelled_sends()
    HANDLE(MPI_Request) :: requests(2)
    STATUSES_TYPE(2) :: statuses
    STATUS_TYPE :: status
    integer :: values(2) = [1, 2], got
    logical :: cancelled
    call MPI_Isend(values(1), 1, MPI_INTEGER, next, 8, MPI_COMM_WORLD, requests(1), ierr)
    call MPI_Isend(values(2), 1, MPI_INTEGER, next, 8, MPI_COMM_WORLD, requests(2), ierr)
    call MPI_Cancel(requests(1), ierr)
    call MPI_Wait(requests(1), status, ierr)
    call MPI_Test_cancelled(status, cancelled, ierr)
    call MPI_Barrier(MPI_COMM_WORLD, ierr)
    call MPI_Recv(got, 1, MPI_INTEGER, previous, 8, MPI_COMM_WORLD, status, ierr)
    call MPI_Waitall(2, requests, statuses, ierr)
    CHECK(cancelled .and. got == 2 .and. requests(2) == MPI_REQUEST_NULL)
  end subroutine

#ifdef PARTITIONS
  subroutine partitions()
    HANDLE(MPI_Request) :: send, receive
    integer, volatile :: sent(6), got(6)
    integer :: i
    logical :: arrived
    call MPI_Psend_init(sent, 3, 2_MPI_COUNT_KIND, MPI_INTEGER, next, 0, MPI_COMM_WORLD, MPI_INFO_NULL, send, ierr)
    call MPI_Precv_init(got, 2, 3_MPI_COUNT_KIND, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, MPI_INFO_NULL, receive, ierr)
    call MPI_Start(send, ierr)
    call MPI_Start(receive, ierr)
    sent = [(i + rank, i=1, 6)]
    call MPI_Pready(2, send, ierr)
    call MPI_Pready_list(1, [1], send, ierr)
    arrived = .false.
    do while (.not. arrived)
      call MPI_Parrived(receive, 1, arrived, ierr)
    end do
    call MPI_Parrived(receive, 0, arrived, ierr)
    call MPI_Barrier(MPI_COMM_WORLD, ierr)
    call MPI_Pready_range(0, 0, send, ierr)
    call MPI_Wait(send, MPI_STATUS_IGNORE, ierr)
    call MPI_Wait(receive, MPI_STATUS_IGNORE, ierr)
    CHECK(.not. arrived .and. all(got == [(i + previous, i=1, 6)]))
    call MPI_Request_free(send, ierr)
    call MPI_Request_free(receive, ierr)
  end subroutine
#endif

  subroutine add_state(old, keyval, state, in, out, flag, error)
    HANDLE(MPI_Comm) :: old
    integer :: keyval, error
    integer(MPI_ADDRESS_KIND) :: state, in, out
    logical :: flag
    out = in + state
    flag = old == MPI_COMM_WORLD
    error = MPI_SUCCESS
  end subroutine

  subroutine count_deletion(comm, keyval, value, state, error)
    HANDLE(MPI_Comm) :: comm
    integer :: keyval, error
    integer(MPI_ADDRESS_KIND) :: value, state
    if (value == 2_8**40 + state) deletions = deletions + 1
    error = MPI_SUCCESS
  end subroutine

  subroutine attributes()
    interface
      integer(c_int64_t) function attribute_in_c(comm, keyval) bind(C)
        import
        integer(c_int), value :: comm, keyval
      end function
    end interface
    integer :: own, plain
    integer(MPI_ADDRESS_KIND), save :: state = 5, value
    logical :: found
    HANDLE(MPI_Comm) :: copy
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, found, ierr)
    CHECK(found .and. value == 2**30 - 1)
    call MPI_Comm_create_keyval(add_state, count_deletion, own, state, ierr)
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, plain, state, ierr)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, own, 2_8**40, ierr)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, plain, -7_8, ierr)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, ierr)
    call MPI_Comm_get_attr(copy, own, value, found, ierr)
    CHECK(found .and. value == 2_8**40 + 5)
    CHECK(attribute_in_c(NUMBER(copy), plain) == -7)
    call MPI_Comm_free(copy, ierr)
    CHECK(deletions == 1)
  end subroutine

  subroutine windows_and_files()
    integer(MPI_ADDRESS_KIND) :: bytes, value
    integer, asynchronous :: memory(2), mine
    logical :: found
    HANDLE(MPI_Win) :: win
    HANDLE(MPI_File) :: file
    memory = 0
    mine = rank
    bytes = 8
    call MPI_Win_create(memory, bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, ierr)
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, found, ierr)
    CHECK(found .and. value == 8)
    call MPI_Win_fence(0, win, ierr)
    call MPI_Put(mine, 1, MPI_INTEGER, next, 1_MPI_ADDRESS_KIND, 1, MPI_INTEGER, win, ierr)
    call MPI_Win_fence(0, win, ierr)
    call MPI_Win_free(win, ierr)
    CHECK(memory(2) == previous)

    call MPI_File_open(MPI_COMM_WORLD, 'a file  ', MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, file, ierr)
    call MPI_File_write_at_all(file, 4_MPI_OFFSET_KIND * rank, rank, 1, MPI_INTEGER, MPI_STATUS_IGNORE, ierr)
    call MPI_File_close(file, ierr)
    inquire (file='a file', size=bytes)
    CHECK(bytes == 4 * ranks .and. file == MPI_FILE_NULL)
  end subroutine

  ! For a blocking call the compiler can make the copies.
  subroutine sections()
    integer :: a(4, 6), i
    a = reshape([(i + 100 * rank, i=1, 24)], shape(a))
    call MPI_Bcast(a(2, :), 6, MPI_INTEGER, 0, MPI_COMM_WORLD, ierr)
    CHECK(all(a(2, :) == [(i, i=2, 24, 4)]) .and. a(1, 1) == 1 + 100 * rank)
  end subroutine

#ifdef OURS
  subroutine sections_that_outlive_the_call()
    type cell
      integer :: number
      real(8) :: other
    end type
    integer, asynchronous :: a(4, 6), b(4, 6), memory(6)
    type(cell), asynchronous :: cells(3)
    integer :: i, error
    HANDLE(MPI_Request) :: requests(4)
    HANDLE(MPI_Datatype) :: second
    HANDLE(MPI_Win) :: win
    CHECK(MPI_SUBARRAYS_SUPPORTED)
    a = reshape([(i + 100 * rank, i=1, 24)], shape(a))
    b = -1
    call MPI_Irecv(b(2:3, 6:1:-2), 6, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, requests(1), ierr)
    call MPI_Isend(a(1, :), 6, MPI_INTEGER, next, 0, MPI_COMM_WORLD, requests(2), ierr)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, ierr)
    CHECK(all([b(2:3, 6:1:-2)] == a(1, :) + 100 * (previous - rank)) .and. count(b == -1) == 18)

    ! Two receives fill different parts of one section.
    call MPI_Type_indexed(1, [1], [1], MPI_INTEGER, second, ierr)
    call MPI_Type_commit(second, ierr)
    call MPI_Irecv(b(1, :), 1, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, requests(1), ierr)
    call MPI_Irecv(b(1, :), 1, second, previous, 1, MPI_COMM_WORLD, requests(2), ierr)
    call MPI_Send(7, 1, MPI_INTEGER, next, 0, MPI_COMM_WORLD, ierr)
    call MPI_Send(8, 1, MPI_INTEGER, next, 1, MPI_COMM_WORLD, ierr)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, ierr)
    call MPI_Type_free(second, ierr)
    CHECK(all(b(1, :) == [7, 8, -1, -1, -1, -1]))

    call MPI_Allreduce_init(a(4, :), b(4, :), 6, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL, requests(1), ierr)
    do i = 1, 3
      a(4, :) = i
      call MPI_Start(requests(1), ierr)
      call MPI_Wait(requests(1), MPI_STATUS_IGNORE, ierr)
      CHECK(all(b(4, :) == i * ranks))
    end do
    call MPI_Request_free(requests(1), ierr)

    memory = [(i + 10 * rank, i=1, 6)]
    call MPI_Win_create(memory, 24_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, ierr)
    call MPI_Win_fence(0, win, ierr)
    call MPI_Get(b(3, :), 6, MPI_INTEGER, next, 0_MPI_ADDRESS_KIND, 6, MPI_INTEGER, win, ierr)
    call MPI_Win_fence(0, win, ierr)
    call MPI_Win_free(win, ierr)
    CHECK(all(b(3, :) == [(i + 10 * next, i=1, 6)]))

    cells = cell(rank, 0.5)
    call MPI_Iallreduce(MPI_IN_PLACE, cells%number, 3, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD, requests(1), ierr)
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE, ierr)
    CHECK(all(cells%number == ranks - 1) .and. all(cells%other == 0.5))

    call MPI_Irecv(b(1, :), 6, MPI_INTEGER, 0, 0, MPI_COMM_SELF, requests(1), ierr)
    call MPI_Request_free(requests(1), error)
    CHECK(error == MPI_ERR_REQUEST)
    call MPI_Send(a(4, :), 6, MPI_INTEGER, 0, 0, MPI_COMM_SELF, ierr)
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE, ierr)
    CHECK(all(b(1, :) == 3))

    call MPI_Buffer_attach(a(1, :), 24, error)
    CHECK(error == MPI_ERR_BUFFER)
    call MPI_Psend_init(a(1, :), 2, 3_MPI_COUNT_KIND, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_INFO_NULL, requests(1), error)
    CHECK(error == MPI_ERR_BUFFER)
  end subroutine
#endif
end module

program main
  use checks
  call MPI_Init(ierr)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierr)
#ifdef F08
  call MPI_Comm_size(size=ranks, comm=MPI_COMM_WORLD)
#else
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, ierr)
#endif
  next = modulo(rank + 1, ranks)
  previous = modulo(rank - 1, ranks)
  call sentinels()
  call strings()
  call logicals()
  call arrays_of_handles()
  call callbacks()
  call cancelled_sends()
#ifdef PARTITIONS
  call partitions()
#endif
  call attributes()
  call windows_and_files()
  call sections()
#ifdef OURS
  call sections_that_outlive_the_call()
#endif
  call MPI_Finalize(ierr)
  if (rank == 0) print '(a, i0)', 'ok ', ranks
end program
