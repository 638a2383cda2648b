; The thread pool. pool.py fills in the names that start with a dollar sign.
;
; Each call in flight holds a lane, and the calls divide the cores evenly. To run a loop, a caller
; posts a job on its lane, which its workers watch, and works as thread 0. The range is cut into a
; share for each thread. A worker empties its own share and a few others; the caller empties all
; that are left, so a worker that is asleep or late delays nobody.
;
; Only the caller writes its lane, and a share is written by its own thread unless it is robbed.
; A share's word has the serial number of the last job that took from it above 16 bits that count
; what was taken. So shares need no resetting, and a worker that comes too late can claim nothing.

; serial (0 while it is written), task, closure, shares, count, grain, threads, first worker
%Job = type { i64, ptr, ptr, ptr, i64, i64, i64, i64 }
; The job, and apart from it what only the caller reads: the last serial, the shares, whether it is
; in use, and the most threads that the call wants
%Lane = type { %Job, [64 x i8], i64, ptr, i64, i64, [96 x i8] }
%Share = type { i64, i64, [112 x i8] }      ; its word, and whether its thread has work in hand
%Bed = type { i32, [124 x i8] }             ; 1 while its worker sleeps: a futex

@lanes = internal global [$lanes x %Lane] zeroinitializer, align 128
@holders = internal global [$lanes x i64] zeroinitializer, align 128 ; pthread_self, or 0
@lanes_used = internal global i64 0, align 128
@tickets = internal global [$lanes x i64] zeroinitializer, align 128 ; of those that wait, or 0
@last_ticket = internal global i64 0, align 128
@waiting = internal global i64 0
@departures = internal global i32 0         ; a futex
@watched = internal global [$max_threads x i8] zeroinitializer, align 128 ; each worker's lane
@beds = internal global [$max_threads x %Bed] zeroinitializer, align 128
@hiring = internal global i32 0, align 128
@workers = internal global i64 0
@handles = internal global [$max_threads x i64] zeroinitializer
@limit = global i64 1                       ; the most threads that may work at once
@homes = global [$max_threads x ptr] zeroinitializer ; the cores of each worker's NUMA node, or null
@homes_from = global i64 0                  ; fewer threads than this are left to the system
@patience = global i64 0, align 128         ; how long an idle worker spins, in nanoseconds
@team = global ptr null                     ; GOMP_parallel, if jobs run on OpenMP's threads
@team_size = global ptr null                ; omp_get_max_threads, in that case
@team_rank = global ptr null                ; and omp_get_thread_num
@name = private constant [9 x i8] c"tunebook\00"

declare i64 @syscall(i64, ...)
declare ptr @calloc(i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sigfillset(ptr)
declare i64 @pthread_self()
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_setname_np(i64, ptr)

; Counts this thread as a caller until it gives the result to `leave`. That is its lane, or -1.
; A call of many loops does so once, so that its core is spoken for between them too.
define i64 @arrive(i64 %most) nounwind {
entry:
  %self = call i64 @pthread_self()
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %next]
  %holder = getelementptr i64, ptr @holders, i64 %n
  %held = load atomic i64, ptr %holder monotonic, align 8
  %free = icmp eq i64 %held, 0
  br i1 %free, label %take, label %next
take:
  %race = cmpxchg ptr %holder, i64 0, i64 %self acquire monotonic
  %won = extractvalue { i64, i1 } %race, 1
  br i1 %won, label %taken, label %next
next:
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $lanes
  br i1 %more, label %look, label %none
taken:
  %most.at = getelementptr %Lane, ptr @lanes, i64 %n, i32 5
  store i64 %most, ptr %most.at, align 8
  %used = load atomic i64, ptr @lanes_used monotonic, align 8
  %is_new = icmp uge i64 %n, %used
  br i1 %is_new, label %widen, label %done
widen:
  %wider = add i64 %n, 1
  atomicrmw umax ptr @lanes_used, i64 %wider monotonic
  br label %done
done:
  ret i64 %n
none:
  ret i64 -1
}

define void @leave(i64 %lane) nounwind {
  %has_one = icmp sge i64 %lane, 0
  br i1 %has_one, label %free, label %done
free:
  %holder = getelementptr i64, ptr @holders, i64 %lane
  store atomic i64 0, ptr %holder seq_cst, align 8
  %waiting = load atomic i64, ptr @waiting seq_cst, align 8
  %is_awaited = icmp ne i64 %waiting, 0
  br i1 %is_awaited, label %tell, label %done
tell:
  atomicrmw add ptr @departures, i32 1 seq_cst
  call i64 (i64, ...) @syscall(i64 $futex, ptr @departures, i64 129, i64 $lanes) ; WAKE_PRIVATE
  br label %done
done:
  ret void
}

; With more calls than cores, later ones wait in turn: sharing cores, they would evict each other's
; data. A call goes ahead once none has ended for `patience` nanoseconds, so long ones hold up none.
define void @queue(i64 %lane, i64 %patience) nounwind {
entry:
  %timeout = alloca { i64, i64 }, align 8
  %limit = load atomic i64, ptr @limit monotonic, align 8
  %census = call { i64, i64, i64 } @census()
  %callers = extractvalue { i64, i64, i64 } %census, 2
  %crowded = icmp ugt i64 %callers, %limit
  %has_lane = icmp sge i64 %lane, 0
  %waits = and i1 %crowded, %has_lane
  br i1 %waits, label %join, label %done
join:
  %seconds = udiv i64 %patience, 1000000000
  %fraction = urem i64 %patience, 1000000000
  %half = insertvalue { i64, i64 } poison, i64 %seconds, 0
  %time = insertvalue { i64, i64 } %half, i64 %fraction, 1
  store { i64, i64 } %time, ptr %timeout, align 8
  %earlier = atomicrmw add ptr @last_ticket, i64 1 monotonic
  %ticket = add i64 %earlier, 1
  %ticket.at = getelementptr i64, ptr @tickets, i64 %lane
  store atomic i64 %ticket, ptr %ticket.at seq_cst, align 8
  atomicrmw add ptr @waiting, i64 1 seq_cst
  br label %look
look:
  %departures = load atomic i32, ptr @departures seq_cst, align 4
  %ahead = call i64 @count_ahead(i64 %ticket)
  %is_next = icmp ult i64 %ahead, %limit
  br i1 %is_next, label %go, label %sleep
sleep:
  %expected = zext i32 %departures to i64
  call i64 (i64, ...) @syscall(i64 $futex, ptr @departures, i64 128, i64 %expected, ptr %timeout)
  %now = load atomic i32, ptr @departures seq_cst, align 4
  %has_moved = icmp ne i32 %now, %departures
  br i1 %has_moved, label %look, label %go
go:
  store atomic i64 0, ptr %ticket.at monotonic, align 8
  atomicrmw sub ptr @waiting, i64 1 monotonic
  br label %done
done:
  ret void
}

; The calls that run, or that wait with an earlier ticket.
define internal i64 @count_ahead(i64 %ticket) nounwind {
entry:
  %used = load atomic i64, ptr @lanes_used monotonic, align 8
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %look]
  %count = phi i64 [0, %entry], [%count.next, %look]
  %holder = getelementptr i64, ptr @holders, i64 %n
  %other.at = getelementptr i64, ptr @tickets, i64 %n
  %held = load atomic i64, ptr %holder seq_cst, align 8
  %other = load atomic i64, ptr %other.at monotonic, align 8
  %is_held = icmp ne i64 %held, 0
  %is_earlier = icmp ult i64 %other, %ticket
  %both = and i1 %is_held, %is_earlier
  %one = zext i1 %both to i64
  %count.next = add i64 %count, %one
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, %used
  br i1 %more, label %look, label %done
done:
  ret i64 %count.next
}

define void @parallel_for(ptr %task, ptr %closure, i64 %count, i64 %asked) nounwind {
entry:
  %limit = load atomic i64, ptr @limit monotonic, align 8
  %allowed = call i64 @llvm.smin.i64(i64 %asked, i64 %limit)
  %wanted = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %several = icmp sgt i64 %wanted, 1
  br i1 %several, label %count_callers, label %alone
count_callers:
  %own = phi i64 [-1, %entry], [%new, %join]
  %census = call { i64, i64, i64 } @census()
  %lane = extractvalue { i64, i64, i64 } %census, 0
  %known = icmp sge i64 %lane, 0
  br i1 %known, label %divide, label %join
join:
  %new = call i64 @arrive(i64 %wanted)
  %joined = icmp sge i64 %new, 0
  br i1 %joined, label %count_callers, label %alone
divide:                                     ; The caller is one of the threads on its cores.
  %rank = extractvalue { i64, i64, i64 } %census, 1
  %callers = extractvalue { i64, i64, i64 } %census, 2
  %before = mul i64 %rank, %limit
  %through = add i64 %before, %limit
  %low = udiv i64 %before, %callers
  %high = udiv i64 %through, %callers
  %cores = sub i64 %high, %low
  %first = sub i64 %low, %rank
  %most.at = getelementptr %Lane, ptr @lanes, i64 %lane, i32 5
  %most = load i64, ptr %most.at, align 8
  %welcome = call i64 @llvm.smin.i64(i64 %wanted, i64 %most)
  %threads = call i64 @llvm.smin.i64(i64 %welcome, i64 %cores)
  %only = icmp eq i64 %callers, 1
  %crowded = icmp uge i64 %callers, %limit
  %offered = select i1 %crowded, i64 1, i64 %threads
  call void @lead(i64 %lane, ptr %task, ptr %closure, i64 %count, i64 %offered, i64 %first,
                  i1 %only)
  call void @leave(i64 %own)
  ret void
alone:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %whole, label %done
whole:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done
done:
  ret void
}

; This thread's lane or -1, how many callers come before it, and how many there are.
define internal { i64, i64, i64 } @census() nounwind {
entry:
  %self = call i64 @pthread_self()
  %used = load atomic i64, ptr @lanes_used monotonic, align 8
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %look]
  %lane = phi i64 [-1, %entry], [%lane.next, %look]
  %rank = phi i64 [0, %entry], [%rank.next, %look]
  %callers = phi i64 [0, %entry], [%callers.next, %look]
  %holder = getelementptr i64, ptr @holders, i64 %n
  %held = load atomic i64, ptr %holder monotonic, align 8
  %is_ours = icmp eq i64 %held, %self
  %lane.next = select i1 %is_ours, i64 %n, i64 %lane
  %rank.next = select i1 %is_ours, i64 %callers, i64 %rank
  %one = call i64 @llvm.umin.i64(i64 %held, i64 1)
  %callers.next = add i64 %callers, %one
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, %used
  br i1 %more, label %look, label %done
done:
  %a = insertvalue { i64, i64, i64 } poison, i64 %lane.next, 0
  %b = insertvalue { i64, i64, i64 } %a, i64 %rank.next, 1
  %c = insertvalue { i64, i64, i64 } %b, i64 %callers.next, 2
  ret { i64, i64, i64 } %c
}

; Runs a loop on at most `wanted` threads. Only a caller that is the `only` one borrows a team.
define internal void @lead(i64 %number, ptr %task, ptr %closure, i64 %count, i64 %wanted,
                           i64 %first, i1 %only) nounwind {
entry:
  %job = alloca %Job, align 8
  %lane = getelementptr %Lane, ptr @lanes, i64 %number
  %serial.at = getelementptr %Lane, ptr %lane, i64 0, i32 2
  %shares.at = getelementptr %Lane, ptr %lane, i64 0, i32 3
  %in_use.at = getelementptr %Lane, ptr %lane, i64 0, i32 4
  %in_use = load i64, ptr %in_use.at, align 8
  %outermost = icmp eq i64 %in_use, 0
  %several = icmp sgt i64 %wanted, 1
  %worthwhile = and i1 %outermost, %several
  br i1 %worthwhile, label %equip, label %alone
equip:
  %shares = call ptr @shares_at(ptr %shares.at)
  %equipped = icmp ne ptr %shares, null
  br i1 %equipped, label %staff, label %alone
staff:
  %team = load atomic ptr, ptr @team monotonic, align 8
  %has_team = icmp ne ptr %team, null
  %borrows = and i1 %has_team, %only
  br i1 %borrows, label %ask, label %hire
ask:
  %team_size = load ptr, ptr @team_size, align 8
  %size = call i32 %team_size()
  %members = zext i32 %size to i64
  br label %decide
hire:
  %others = sub i64 %wanted, 1
  %needed = add i64 %first, %others
  %workers = call i64 @grow(i64 %needed)
  %ours = sub i64 %workers, %first
  %hired = add i64 %ours, 1
  br label %decide
decide:
  %at_hand = phi i64 [%members, %ask], [%hired, %hire]
  %threads = call i64 @llvm.smin.i64(i64 %wanted, i64 %at_hand)
  %helped = icmp sgt i64 %threads, 1
  br i1 %helped, label %describe, label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  ret void
describe:                                   ; Shares count in grains, so that 16 bits are enough.
  %last = load i64, ptr %serial.at, align 8
  %serial = add i64 %last, 1
  store i64 %serial, ptr %serial.at, align 8
  store i64 1, ptr %in_use.at, align 8
  %coarse = lshr i64 %count, 15
  %grain = add i64 %coarse, 1
  %job.1 = insertvalue %Job zeroinitializer, ptr %task, 1
  %job.2 = insertvalue %Job %job.1, ptr %closure, 2
  %job.3 = insertvalue %Job %job.2, ptr %shares, 3
  %job.4 = insertvalue %Job %job.3, i64 %count, 4
  %job.5 = insertvalue %Job %job.4, i64 %grain, 5
  %job.6 = insertvalue %Job %job.5, i64 %threads, 6
  %unnumbered = insertvalue %Job %job.6, i64 %first, 7
  store %Job %unnumbered, ptr %job, align 8
  store i64 %serial, ptr %job, align 8
  br i1 %borrows, label %borrow, label %post
borrow:                                     ; The whole team: another size would restart it.
  call void %team(ptr @guest, ptr %job, i32 0, i32 0)
  br label %done
post:
  call void @enlist(i64 %number, i64 %first, i64 %threads)
  store atomic i64 0, ptr %lane monotonic, align 8
  fence release
  store volatile %Job %unnumbered, ptr %lane, align 8
  store atomic i64 %serial, ptr %lane seq_cst, align 8
  call void @wake_children(i64 0, i64 %first, i64 %threads)
  call void @work(ptr %job, i64 0)
  call void @await_workers(ptr %shares, i64 %threads)
  br label %done
done:
  store i64 0, ptr %in_use.at, align 8
  ret void
}

; A lane's shares are made at its first job. Null if there is no memory.
define internal ptr @shares_at(ptr %place) nounwind {
  %shares = load ptr, ptr %place, align 8
  %missing = icmp eq ptr %shares, null
  br i1 %missing, label %make, label %done
make:
  %made = call ptr @calloc(i64 $max_threads, i64 128)
  store ptr %made, ptr %place, align 8
  ret ptr %made
done:
  ret ptr %shares
}

; Has these workers watch the lane. Nothing is written that is so already, since all read it.
define internal void @enlist(i64 %lane, i64 %first, i64 %threads) nounwind {
entry:
  %ours = trunc i64 %lane to i8
  %others = sub i64 %threads, 1
  %end = add i64 %first, %others
  %patience = load atomic i64, ptr @patience monotonic, align 8
  %resting = icmp eq i64 %patience, 0
  br i1 %resting, label %rouse, label %look
rouse:
  store atomic i64 $spin_nanoseconds, ptr @patience monotonic, align 8
  br label %look
look:
  %worker = phi i64 [%first, %entry], [%first, %rouse], [%following, %next]
  %watched.at = getelementptr i8, ptr @watched, i64 %worker
  %watched = load atomic i8, ptr %watched.at monotonic, align 1
  %same = icmp eq i8 %watched, %ours
  br i1 %same, label %next, label %turn
turn:
  store atomic i8 %ours, ptr %watched.at seq_cst, align 1
  br label %next
next:
  %following = add i64 %worker, 1
  %more = icmp ult i64 %following, %end
  br i1 %more, label %look, label %done
done:
  ret void
}

; Thread 0 visits every share. Another visits its own, and those 1, 2, 4, ... places on.
define internal void @work(ptr %job.at, i64 %id) nounwind {
entry:
  %job = load %Job, ptr %job.at, align 8
  %serial = extractvalue %Job %job, 0
  %task = extractvalue %Job %job, 1
  %closure = extractvalue %Job %job, 2
  %shares = extractvalue %Job %job, 3
  %count = extractvalue %Job %job, 4
  %grain = extractvalue %Job %job, 5
  %threads = extractvalue %Job %job, 6
  %last = sub i64 %count, 1
  %whole = udiv i64 %last, %grain
  %grains = add i64 %whole, 1
  %each = udiv i64 %grains, %threads
  %spare = urem i64 %grains, %threads
  %untouched = shl i64 %serial, 16
  %in_hand = getelementptr %Share, ptr %shares, i64 %id, i32 1
  %leads = icmp eq i64 %id, 0
  br label %visit
visit:
  %distance = phi i64 [0, %entry], [%further, %leave]
  %ahead = add i64 %id, %distance
  %wrapped = sub i64 %ahead, %threads
  %share = call i64 @llvm.umin.i64(i64 %ahead, i64 %wrapped)
  %word.at = getelementptr %Share, ptr %shares, i64 %share
  %is_longer = icmp ult i64 %share, %spare
  %extra = zext i1 %is_longer to i64
  %length = add i64 %each, %extra
  %even = mul i64 %share, %each
  %shift = call i64 @llvm.umin.i64(i64 %share, i64 %spare)
  %start = add i64 %even, %shift
  br label %look
look:                                       ; A later job's word leaves less than nothing.
  %has_said = phi i1 [false, %visit], [true, %claim], [true, %run]
  %word = load atomic i64, ptr %word.at acquire, align 8
  %current = call i64 @llvm.umax.i64(i64 %word, i64 %untouched)
  %taken = sub i64 %current, %untouched
  %any = icmp ult i64 %taken, %length
  br i1 %any, label %found, label %empty
found:
  br i1 %has_said, label %claim, label %say
say:                                        ; An addition: a late worker may have this number too.
  atomicrmw add ptr %in_hand, i64 1 monotonic
  br label %claim
claim:                                      ; Half of what is left
  %left = sub i64 %length, %taken
  %kept = lshr i64 %left, 1
  %stop = sub i64 %length, %kept
  %claimed = add i64 %untouched, %stop
  %race = cmpxchg ptr %word.at, i64 %word, i64 %claimed acq_rel acquire
  %won = extractvalue { i64, i1 } %race, 1
  br i1 %won, label %run, label %look
run:
  %from = add i64 %start, %taken
  %to = add i64 %start, %stop
  %begin = mul i64 %from, %grain
  %past = mul i64 %to, %grain
  %end = call i64 @llvm.umin.i64(i64 %past, i64 %count)
  call void %task(ptr %closure, i64 %begin, i64 %end, i64 %id)
  br label %look
empty:
  br i1 %has_said, label %finish, label %leave
finish:
  atomicrmw sub ptr %in_hand, i64 1 release
  br label %leave
leave:
  %doubling = call i64 @llvm.umax.i64(i64 %distance, i64 1)
  %step = select i1 %leads, i64 1, i64 %doubling
  %further = add i64 %distance, %step
  %more = icmp ult i64 %further, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

; Once all shares are empty, waits for the threads that still have work in hand.
define internal void @await_workers(ptr %shares, i64 %threads) nounwind {
entry:
  br label %next
next:
  %id = phi i64 [1, %entry], [%following, %finished]
  %in_hand.at = getelementptr %Share, ptr %shares, i64 %id, i32 1
  br label %look
look:
  %spins = phi i64 [0, %next], [%spins.next, %spin], [%spins.next, %yield]
  %in_hand = load atomic i64, ptr %in_hand.at acquire, align 8
  %idle = icmp eq i64 %in_hand, 0
  br i1 %idle, label %finished, label %spin
spin:
  $pause
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 1024
  br i1 %patient, label %look, label %yield
yield:                                      ; The worker may be waiting for this very core.
  call i32 @sched_yield()
  br label %look
finished:
  %following = add i64 %id, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

; What each of OpenMP's threads runs. If fewer come than there are shares, thread 0 empties those.
define internal void @guest(ptr %job) nounwind {
  %team_rank = load ptr, ptr @team_rank, align 8
  %rank = call i32 %team_rank()
  %id = zext i32 %rank to i64
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %threads = load i64, ptr %threads.at, align 8
  %needed = icmp ult i64 %id, %threads
  br i1 %needed, label %help, label %done
help:
  call void @work(ptr %job, i64 %id)
  br label %done
done:
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %job = alloca %Job, align 8
  %seen = alloca i64, align 8
  store i64 0, ptr %seen, align 8
  %worker = ptrtoint ptr %argument to i64
  %bed = getelementptr %Bed, ptr @beds, i64 %worker
  br label %rise
rise:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %spins = phi i64 [0, %rise], [%spins.next, %spin], [0, %clock]
  %id = call i64 @new_job(i64 %worker, ptr %seen, ptr %job)
  %called = icmp ne i64 %id, 0
  br i1 %called, label %help, label %spin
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
  %late_id = call i64 @new_job(i64 %worker, ptr %seen, ptr %job)
  %late = icmp ne i64 %late_id, 0
  br i1 %late, label %get_up, label %sleep
sleep:
  call i64 (i64, ...) @syscall(i64 $futex, ptr %bed, i64 128, i64 1, ptr null) ; WAIT_PRIVATE
  br label %get_up
get_up:
  store atomic i32 0, ptr %bed monotonic, align 4
  br i1 %late, label %help, label %rise
help:
  %member = phi i64 [%id, %look], [%late_id, %get_up]
  %read = load %Job, ptr %job, align 8
  %threads = extractvalue %Job %read, 6
  %first = extractvalue %Job %read, 7
  call void @wake_children(i64 %member, i64 %first, i64 %threads)
  call void @work(ptr %job, i64 %member)
  br label %rise
}

; If the lane that the worker watches has a job for it other than `seen`, copies that, and returns
; the worker's thread number in it. Otherwise returns 0.
define internal i64 @new_job(i64 %worker, ptr %seen, ptr %copy) nounwind {
entry:
  %watched.at = getelementptr i8, ptr @watched, i64 %worker
  %watched = load atomic i8, ptr %watched.at seq_cst, align 1
  %number = zext i8 %watched to i64
  %lane = getelementptr %Lane, ptr @lanes, i64 %number
  %serial = load atomic i64, ptr %lane seq_cst, align 8
  %shifted = shl i64 %serial, 8
  %which = or i64 %shifted, %number
  %last = load i64, ptr %seen, align 8
  %is_new = icmp ne i64 %which, %last
  %is_whole = icmp ne i64 %serial, 0
  %both = and i1 %is_new, %is_whole
  br i1 %both, label %read, label %none
read:                                       ; The caller may begin the next job meanwhile.
  %job = load volatile %Job, ptr %lane, align 8
  fence acquire
  %again = load atomic i64, ptr %lane monotonic, align 8
  %unchanged = icmp eq i64 %again, %serial
  br i1 %unchanged, label %keep, label %none
keep:
  store i64 %which, ptr %seen, align 8
  store %Job %job, ptr %copy, align 8
  %threads = extractvalue %Job %job, 6
  %first = extractvalue %Job %job, 7
  %place = sub i64 %worker, %first
  %id = add i64 %place, 1
  %is_member = icmp ult i64 %id, %threads
  %result = select i1 %is_member, i64 %id, i64 0
  ret i64 %result
none:
  ret i64 0
}

; Threads wake each other as a binary tree, so the caller makes two system calls at most.
define internal void @wake_children(i64 %id, i64 %first, i64 %threads) nounwind {
entry:
  %twice = shl i64 %id, 1
  %elder = add i64 %twice, 1
  %past = add i64 %twice, 3
  %end = call i64 @llvm.umin.i64(i64 %past, i64 %threads)
  %before = sub i64 %first, 1
  br label %next
next:
  %child = phi i64 [%elder, %entry], [%sibling, %look], [%sibling, %wake]
  %sibling = add i64 %child, 1
  %exists = icmp ult i64 %child, %end
  br i1 %exists, label %look, label %done
look:
  %worker = add i64 %before, %child
  %bed = getelementptr %Bed, ptr @beds, i64 %worker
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

; Starts workers until there are `wanted` or the system refuses, and returns how many there are.
define internal i64 @grow(i64 %wanted) nounwind {
entry:
  %all = alloca [128 x i8], align 8
  %before = alloca [128 x i8], align 8
  %present = load atomic i64, ptr @workers acquire, align 8
  %suffice = icmp uge i64 %present, %wanted
  br i1 %suffice, label %as_is, label %lock
lock:
  %was_hiring = atomicrmw xchg ptr @hiring, i32 1 acquire
  %free = icmp eq i32 %was_hiring, 0
  br i1 %free, label %count, label %as_is
as_is:
  ret i64 %present
count:
  %workers = load atomic i64, ptr @workers monotonic, align 8
  %enough = icmp uge i64 %workers, %wanted
  br i1 %enough, label %done, label %start
start:                                      ; Signals are for the program's own threads.
  %handle.at = getelementptr i64, ptr @handles, i64 %workers
  %argument = inttoptr i64 %workers to ptr
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 2, ptr %all, ptr %before) ; SIG_SETMASK
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %argument)
  call i32 @pthread_sigmask(i32 2, ptr %before, ptr null)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %enrol, label %done
enrol:
  %more = add i64 %workers, 1
  store atomic i64 %more, ptr @workers release, align 8
  %handle = load i64, ptr %handle.at, align 8
  call i32 @pthread_setname_np(i64 %handle, ptr @name)
  br label %count
done:
  call void @settle()
  store atomic i32 0, ptr @hiring release, align 4
  ret i64 %workers
}

; Gives each worker its node's cores or else the process's: the thread that started it may be pinned.
define void @settle() nounwind {
entry:
  %cores = alloca [$mask_bytes x i8], align 8
  %workers = load atomic i64, ptr @workers acquire, align 8
  %threads = add i64 %workers, 1
  %homes_from = load i64, ptr @homes_from, align 8
  %spans_nodes = icmp uge i64 %threads, %homes_from
  %process = call i32 @getpid()
  %unknown = call i32 @sched_getaffinity(i32 %process, i64 $mask_bytes, ptr %cores)
  %known = icmp eq i32 %unknown, 0
  br i1 %known, label %next, label %done
next:
  %worker = phi i64 [0, %entry], [%following, %place]
  %exists = icmp ult i64 %worker, %workers
  br i1 %exists, label %place, label %done
place:
  %handle.at = getelementptr i64, ptr @handles, i64 %worker
  %handle = load i64, ptr %handle.at, align 8
  %home.at = getelementptr ptr, ptr @homes, i64 %worker
  %home = load ptr, ptr %home.at, align 8
  %has_home = icmp ne ptr %home, null
  %goes_home = and i1 %has_home, %spans_nodes
  %mask = select i1 %goes_home, ptr %home, ptr %cores
  call i32 @pthread_setaffinity_np(i64 %handle, i64 $mask_bytes, ptr %mask)
  %following = add i64 %worker, 1
  br label %next
done:
  ret void
}

; For a forked child, which has none of its parent's threads.
define void @reset() nounwind {
  call void @llvm.memset.p0.i64(ptr @lanes, i8 0,
      i64 ptrtoint (ptr getelementptr (%Lane, ptr null, i64 $lanes) to i64), i1 false)
  call void @llvm.memset.p0.i64(ptr @holders, i8 0,
      i64 ptrtoint (ptr getelementptr (i64, ptr null, i64 $lanes) to i64), i1 false)
  call void @llvm.memset.p0.i64(ptr @tickets, i8 0,
      i64 ptrtoint (ptr getelementptr (i64, ptr null, i64 $lanes) to i64), i1 false)
  store i64 0, ptr @waiting, align 8
  store i64 0, ptr @workers, align 8
  store ptr null, ptr @team, align 8
  store i32 0, ptr @hiring, align 4
  ret void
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
