! subject.c's counterpart, with a module procedure and an external one.
module shards
    use iso_c_binding
    implicit none
    interface
        subroutine driver_start() bind(c)
        end subroutine
        integer(c_int) function gettid() bind(c)
            import
        end function
    end interface
contains
    subroutine fetch_shard()
        print "(a, a, i0)", "ready", achar(9), gettid()
        flush (6)
        call sleep(1000) ! at fetch_shard
        print *, "woken"
    end subroutine
end module

subroutine train_step()
    use shards
    call fetch_shard() ! at train_step
    print *, "stepped"
end subroutine

program train
    use shards
    call driver_start()
    call train_step() ! at train
    print *, "trained"
end program
