; The thread pool. pool.py fills in the names that start with a dollar sign.
;
; One caller at a time owns the pool. It cuts the range into a share for each thread, opens the
; region, and works as thread 0. Once nothing is left to claim it closes the region and waits for
; the workers that are inside, so one that is asleep or late delays nobody.
;
; The gate is one word: bits 0-14 count the workers inside, bit 15 says that the region is open,
; bits 16-31 hold its thread count and bits 32-63 its serial number.

%Region = type { i64, ptr, ptr }            ; gate, task, closure
%Share = type { i64, i64, [112 x i8] }      ; next, end
%Bed = type { i32, [124 x i8] }             ; 1 while its worker sleeps: a futex

@region = internal global %Region zeroinitializer, align 128
@shares = internal global [$max_threads x %Share] zeroinitializer, align 128
@beds = internal global [$max_threads x %Bed] zeroinitializer, align 128
@owned = internal global i32 0, align 128
@limit = global i64 1                       ; the most threads that a region may use
@workers = global i64 0                     ; how many were started: they are threads 1, 2, ...
@handles = global [$max_threads x i64] zeroinitializer
@patience = global i64 0, align 128         ; how long an idle worker spins, in nanoseconds
@team = global ptr null                     ; GOMP_parallel, if regions run on OpenMP's threads
@team_size = global ptr null                ; omp_get_max_threads, in that case
@arrived = internal global i64 0, align 128 ; how many of those have come to this region
@name = private constant [9 x i8] c"tunebook\00"

declare i64 @syscall(i64, ...)
declare i32 @clock_gettime(i32, ptr)
declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sigfillset(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_setname_np(i64, ptr)

define void @parallel_for(ptr %task, ptr %closure, i64 %count, i64 %asked) nounwind {
entry:
  %limit = load atomic i64, ptr @limit monotonic, align 8
  %allowed = call i64 @llvm.smin.i64(i64 %asked, i64 %limit)
  %wanted = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %several = icmp sgt i64 %wanted, 1
  br i1 %several, label %acquire, label %alone
acquire:
  %was_owned = atomicrmw xchg ptr @owned, i32 1 acquire
  %free = icmp eq i32 %was_owned, 0
  br i1 %free, label %staff, label %alone
alone:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %whole, label %done
whole:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done
staff:
  %team = load atomic ptr, ptr @team monotonic, align 8
  %own = icmp eq ptr %team, null
  br i1 %own, label %hire, label %ask
ask:
  %team_size = load ptr, ptr @team_size, align 8
  %size = call i32 %team_size()
  %members = zext i32 %size to i64
  %lent = call i64 @llvm.umin.i64(i64 %wanted, i64 %members)
  br label %share
hire:
  %hired = call i64 @grow(i64 %wanted)
  br label %share
share:
  %threads = phi i64 [%lent, %ask], [%hired, %hire]
  %each = udiv i64 %count, %threads
  %spare = urem i64 %count, %threads
  br label %cut
cut:
  %i = phi i64 [0, %share], [%i.next, %cut]
  %begin = phi i64 [0, %share], [%end, %cut]
  %longer = icmp ult i64 %i, %spare
  %extra = zext i1 %longer to i64
  %length = add i64 %each, %extra
  %end = add i64 %begin, %length
  %next.at = getelementptr %Share, ptr @shares, i64 %i, i32 0
  %end.at = getelementptr %Share, ptr @shares, i64 %i, i32 1
  store i64 %begin, ptr %next.at, align 8
  store i64 %end, ptr %end.at, align 8
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, %threads
  br i1 %more, label %cut, label %describe
describe:
  store ptr %task, ptr getelementptr (%Region, ptr @region, i64 0, i32 1)
  store ptr %closure, ptr getelementptr (%Region, ptr @region, i64 0, i32 2)
  br i1 %own, label %open, label %borrow
borrow:                                     ; The whole team: another size would restart it.
  store i64 0, ptr @arrived, align 8
  %argument = inttoptr i64 %threads to ptr
  call void %team(ptr @guest, ptr %argument, i32 0, i32 0)
  br label %release
open:
  store atomic i64 $spin_nanoseconds, ptr @patience monotonic, align 8
  ; An addition, because a late worker may be changing the low bits just now.
  %gate = load atomic i64, ptr @region monotonic, align 8
  %old.field = and i64 %gate, u0xFFFF0000
  %new.field = shl i64 %threads, 16
  %change = sub i64 %new.field, %old.field
  %opening = add i64 %change, u0x100008000
  %opened = atomicrmw add ptr @region, i64 %opening seq_cst
  call void @wake_children(i64 0, i64 %threads)
  call void @work(i64 0, i64 %threads)
  %closed = atomicrmw sub ptr @region, i64 u0x8000 seq_cst
  br label %wait
wait:
  %spins = phi i64 [0, %open], [%spins.next, %spin], [%spins.next, %yield]
  %now = load atomic i64, ptr @region acquire, align 8
  %inside = and i64 %now, u0x7FFF
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %release, label %spin
spin:
  $pause
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 1024
  br i1 %patient, label %wait, label %yield
yield:                                      ; The worker may be waiting for this very core.
  call i32 @sched_yield()
  br label %wait
release:
  store atomic i32 0, ptr @owned release, align 4
  br label %done
done:
  ret void
}

; Empties the thread's own share and then the others', taking half of what is left each time.
define internal void @work(i64 %id, i64 %threads) nounwind {
entry:
  %task = load ptr, ptr getelementptr (%Region, ptr @region, i64 0, i32 1)
  %closure = load ptr, ptr getelementptr (%Region, ptr @region, i64 0, i32 2)
  br label %visit
visit:
  %share = phi i64 [%id, %entry], [%neighbour, %leave]
  %next.at = getelementptr %Share, ptr @shares, i64 %share, i32 0
  %end.at = getelementptr %Share, ptr @shares, i64 %share, i32 1
  %end = load i64, ptr %end.at, align 8
  br label %look
look:
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %end, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %leave
claim:
  %kept = lshr i64 %left, 1
  %stop = sub i64 %end, %kept
  %race = cmpxchg ptr %next.at, i64 %begin, i64 %stop monotonic monotonic
  %won = extractvalue { i64, i1 } %race, 1
  br i1 %won, label %run, label %look
run:
  call void %task(ptr %closure, i64 %begin, i64 %stop, i64 %id)
  br label %look
leave:
  %after = add i64 %share, 1
  %wraps = icmp eq i64 %after, %threads
  %neighbour = select i1 %wraps, i64 0, i64 %after
  %home = icmp eq i64 %neighbour, %id
  br i1 %home, label %done, label %visit
done:
  ret void
}

; What each of OpenMP's threads runs. If fewer come than there are shares, they empty them all.
define internal void @guest(ptr %argument) nounwind {
  %threads = ptrtoint ptr %argument to i64
  %id = atomicrmw add ptr @arrived, i64 1 monotonic
  %needed = icmp ult i64 %id, %threads
  br i1 %needed, label %help, label %done
help:
  call void @work(i64 %id, i64 %threads)
  br label %done
done:
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %id = ptrtoint ptr %argument to i64
  br label %idle
idle:
  %seen = phi i64 [-1, %entry], [%serial, %invited], [%serial, %exit]
  %gate = call i64 @await(i64 %id, i64 %seen)
  br label %invited
invited:
  %serial = lshr i64 %gate, 32
  %open = call i1 @is_open(i64 %gate)
  br i1 %open, label %enter, label %idle
enter:                                      ; The region may have closed since, or be another.
  %found = atomicrmw add ptr @region, i64 1 seq_cst
  %threads = call i64 @thread_count(i64 %found)
  %still = call i1 @is_open(i64 %found)
  %member = icmp ult i64 %id, %threads
  %welcome = and i1 %still, %member
  br i1 %welcome, label %help, label %exit
help:
  call void @wake_children(i64 %id, i64 %threads)
  call void @work(i64 %id, i64 %threads)
  br label %exit
exit:
  %left = atomicrmw sub ptr @region, i64 1 release
  br label %idle
}

; Returns the gate once it shows a region after `seen` that has a share for this thread.
define internal i64 @await(i64 %id, i64 %seen) nounwind {
entry:
  %bed = getelementptr %Bed, ptr @beds, i64 %id
  br label %rise
rise:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %spins = phi i64 [0, %rise], [%spins.next, %spin], [0, %clock]
  %gate = load atomic i64, ptr @region monotonic, align 8
  %called = call i1 @invites(i64 %gate, i64 %id, i64 %seen)
  br i1 %called, label %done, label %spin
spin:
  $pause
  %spins.next = add i64 %spins, 1
  %soon = icmp ult i64 %spins, 64
  br i1 %soon, label %look, label %clock
clock:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %patience = load atomic i64, ptr @patience monotonic, align 8
  %patient = icmp ult i64 %waited, %patience
  br i1 %patient, label %look, label %lie_down
lie_down:                                   ; Say so first, then look again: no call is missed.
  store atomic i32 1, ptr %bed seq_cst, align 4
  %last = load atomic i64, ptr @region seq_cst, align 8
  %late = call i1 @invites(i64 %last, i64 %id, i64 %seen)
  br i1 %late, label %get_up, label %sleep
sleep:
  call i64 (i64, ...) @syscall(i64 $futex, ptr %bed, i64 128, i64 1, ptr null) ; WAIT_PRIVATE
  br label %get_up
get_up:
  store atomic i32 0, ptr %bed monotonic, align 4
  br label %rise
done:
  ret i64 %gate
}

; Threads wake each other as a binary tree, so the caller makes two system calls at most.
define internal void @wake_children(i64 %id, i64 %threads) nounwind {
entry:
  %twice = shl i64 %id, 1
  %first = add i64 %twice, 1
  %past = add i64 %twice, 3
  %end = call i64 @llvm.umin.i64(i64 %past, i64 %threads)
  br label %next
next:
  %child = phi i64 [%first, %entry], [%sibling, %look], [%sibling, %wake]
  %sibling = add i64 %child, 1
  %exists = icmp ult i64 %child, %end
  br i1 %exists, label %look, label %done
look:
  %bed = getelementptr %Bed, ptr @beds, i64 %child
  %state = load atomic i32, ptr %bed seq_cst, align 4
  %asleep = icmp ne i32 %state, 0
  br i1 %asleep, label %wake, label %next
wake:
  store atomic i32 0, ptr %bed seq_cst, align 4
  call i64 (i64, ...) @syscall(i64 $futex, ptr %bed, i64 129, i64 1) ; WAKE_PRIVATE
  br label %next
done:
  ret void
}

; Starts workers until there are `wanted` threads or the system refuses; returns how many to use.
define internal i64 @grow(i64 %wanted) nounwind {
entry:
  %all = alloca [128 x i8], align 8
  %before = alloca [128 x i8], align 8
  %cores = alloca [$mask_bytes x i8], align 8
  br label %count
count:
  %workers = load i64, ptr @workers, align 8
  %id = add i64 %workers, 1
  %enough = icmp uge i64 %id, %wanted
  br i1 %enough, label %done, label %start
start:                                      ; Signals are for the program's own threads.
  %handle.at = getelementptr i64, ptr @handles, i64 %workers
  %argument = inttoptr i64 %id to ptr
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 2, ptr %all, ptr %before) ; SIG_SETMASK
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %argument)
  call i32 @pthread_sigmask(i32 2, ptr %before, ptr null)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %enrol, label %done
enrol:
  store atomic i64 %id, ptr @workers release, align 8
  %handle = load i64, ptr %handle.at, align 8
  call i32 @pthread_setname_np(i64 %handle, ptr @name)
  %process = call i32 @getpid()
  %unknown = call i32 @sched_getaffinity(i32 %process, i64 $mask_bytes, ptr %cores)
  %known = icmp eq i32 %unknown, 0
  br i1 %known, label %place, label %count
place:                                      ; The process's cores: this thread may be pinned.
  call i32 @pthread_setaffinity_np(i64 %handle, i64 $mask_bytes, ptr %cores)
  br label %count
done:
  %threads = call i64 @llvm.umin.i64(i64 %id, i64 %wanted)
  ret i64 %threads
}

; For a forked child, which has none of its parent's threads.
define void @reset() nounwind {
  store i64 0, ptr @region, align 8
  store i64 0, ptr @workers, align 8
  store ptr null, ptr @team, align 8
  store i32 0, ptr @owned, align 4
  ret void
}

define internal i1 @invites(i64 %gate, i64 %id, i64 %seen) nounwind {
  %serial = lshr i64 %gate, 32
  %new = icmp ne i64 %serial, %seen
  %threads = call i64 @thread_count(i64 %gate)
  %member = icmp ult i64 %id, %threads
  %both = and i1 %new, %member
  ret i1 %both
}

define internal i64 @thread_count(i64 %gate) nounwind {
  %high = lshr i64 %gate, 16
  %threads = and i64 %high, u0xFFFF
  ret i64 %threads
}

define internal i1 @is_open(i64 %gate) nounwind {
  %bit = and i64 %gate, u0x8000
  %open = icmp ne i64 %bit, 0
  ret i1 %open
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca [2 x i64], align 8
  call i32 @clock_gettime(i32 1, ptr %time) ; CLOCK_MONOTONIC
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time, align 8
  %fraction = load i64, ptr %fraction.at, align 8
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}
