; The CPU's thread pool. The thread that launches takes slot 0, and each worker one of the rest.
;
; Every slot gets an equal share of the cubes, the same from launch to launch, which keeps data in
; the cache of the core that used it. A thread claims chunks of its own share, then of the others,
; so a launch never waits for a worker to wake. Workers wake one another, as a binary tree.
; On a busy machine a worker may lose its core in the middle of a chunk, and the launch must wait.
; If it then takes longer than the launching thread would have alone, that kernel does run alone for
; several times the time lost. So waiting for workers costs only a small share of a program's time.
; What is written at different times lies in different cache lines.

; epoch (odd while a launch is open), kernel, arguments, chunk, threads
%Job = type { i64, ptr, ptr, i64, i64, [88 x i8] }
%Counter = type { i64, [120 x i8] }
; next cube, end of the share, pool, number; then asleep, lock
%Slot = type { i64, i64, ptr, i64, [32 x i8], i64, ptr, [48 x i8] }
; the job, workers inside it, whether a launch owns the pool, until when kernels run alone (by a hash
; of their address), the slots
%Pool = type { %Job, %Counter, %Counter, [16 x i64], [0 x %Slot] }

@spins = private constant i64 4000       ; some 50 to 200 microseconds
@nap_microseconds = private constant i64 50
@alone_for_each_lost = private constant double 16.0
@longest_alone = private constant double 2.0e8       ; nanoseconds

declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare zeroext i1 @poll_for_stop(ptr)   ; these four are in calling.ll
declare zeroext i1 @is_stopped(ptr)
declare zeroext i1 @end_launch(ptr)
declare i64 @nanoseconds()

; Gives whether it could make the locks. A worker that fails to start only leaves its share to others.
define zeroext i1 @start(ptr %pool, i64 %threads) nounwind {
entry:
  %threads.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  store i64 %threads, ptr %threads.at
  br label %each
each:                                    ; downwards, so that a worker's children have their locks
  %above = phi i64 [%threads, %entry], [%n, %spawn]
  %n = sub i64 %above, 1
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %n
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %number.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %lock.at = getelementptr %Slot, ptr %slot, i64 0, i32 6
  %lock = call ptr @PyThread_allocate_lock()
  store ptr %pool, ptr %pool.at
  store i64 %n, ptr %number.at
  store ptr %lock, ptr %lock.at
  %made = icmp ne ptr %lock, null
  br i1 %made, label %hold, label %done
hold:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  %is_worker = icmp ne i64 %n, 0
  br i1 %is_worker, label %spawn, label %done
spawn:
  call i64 @PyThread_start_new_thread(ptr @worker, ptr %slot)
  br label %each
done:
  ret i1 %made
}

; Call it with the GIL. If a signal handler raises meanwhile, it returns with that exception set.
define void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %cubes, i64 %per_share) nounwind {
  %thread = call ptr @PyEval_SaveThread()
  call void @share_out(ptr %pool, ptr %kernel, ptr %arguments, i64 %cubes, i64 %per_share)
  call void @PyEval_RestoreThread(ptr %thread)
  call zeroext i1 @end_launch(ptr %arguments)
  ret void
}

define private void @share_out(ptr %pool, ptr %kernel, ptr %arguments, i64 %cubes, i64 %per_share) nounwind {
entry:
  %kernel.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %arguments.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %chunk.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  %threads.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %owned.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 0, i32 6
  %threads = load i64, ptr %threads.at
  %chunks = mul i64 %threads, %per_share
  %smaller = udiv i64 %cubes, %chunks
  %part = add i64 %smaller, 1
  %is_single = icmp eq i64 %threads, 1   ; then one call runs them all, and can tell that it does
  %chunk = select i1 %is_single, i64 %cubes, i64 %part
  %address = ptrtoint ptr %kernel to i64
  %mixed = mul i64 %address, -7046029254386353131
  %hash = lshr i64 %mixed, 60
  %until.at = getelementptr %Pool, ptr %pool, i64 0, i32 3, i64 %hash
  %has_spare_cubes = icmp ugt i64 %cubes, %threads
  br label %try
try:
  %from = phi i64 [0, %entry], [%to, %alone]
  %more_cubes = icmp slt i64 %from, %cubes
  %stopped = call zeroext i1 @is_stopped(ptr %arguments)
  %any = select i1 %stopped, i1 false, i1 %more_cubes
  br i1 %any, label %recall, label %done
recall:
  %began = call i64 @nanoseconds()
  %until = load atomic i64, ptr %until.at monotonic, align 8
  %lost_lately = icmp slt i64 %began, %until
  %stays_alone = and i1 %lost_lately, %has_spare_cubes
  br i1 %stays_alone, label %alone, label %take
take:
  %owned = atomicrmw xchg ptr %owned.at, i64 1 acquire
  %is_free = icmp eq i64 %owned, 0
  br i1 %is_free, label %divide, label %alone
alone:                                   ; make headway until the workers are free, or worth a try
  %past = add i64 %from, %chunk
  %to = call i64 @llvm.smin.i64(i64 %past, i64 %cubes)
  call void %kernel(ptr %arguments, i64 %from, i64 %to)
  br label %try
divide:
  %left = sub i64 %cubes, %from
  %even = udiv i64 %left, %threads
  %odd = urem i64 %left, %threads
  br label %deal
deal:
  %n = phi i64 [0, %divide], [%n.next, %deal]
  %first = phi i64 [%from, %divide], [%end, %deal]
  %gets_more = icmp ult i64 %n, %odd
  %more = zext i1 %gets_more to i64
  %share = add i64 %even, %more
  %end = add i64 %first, %share
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %n, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %n, i32 1
  store i64 %first, ptr %next.at
  store i64 %end, ptr %end.at
  %n.next = add i64 %n, 1
  %dealt = icmp eq i64 %n.next, %threads
  br i1 %dealt, label %open, label %deal
open:
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %chunk, ptr %chunk.at
  atomicrmw add ptr %pool, i64 1 seq_cst
  %own_cubes = call i64 @work(ptr %pool, i64 0)
  %worked = call i64 @nanoseconds()
  atomicrmw add ptr %pool, i64 1 seq_cst
  br label %wait
wait:
  %spun = phi i64 [0, %open], [%spun.next, %pause], [%spun, %nap]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %all_left = icmp eq i64 %inside, 0
  br i1 %all_left, label %finished, label %idle
idle:
  %spins = load i64, ptr @spins
  %patient = icmp ult i64 %spun, %spins
  br i1 %patient, label %pause, label %nap
pause:
  ; PAUSE
  %spun.next = add i64 %spun, 1
  br label %wait
nap:                                     ; nobody releases slot 0's lock
  %lock = load ptr, ptr %lock.at
  call zeroext i1 @poll_for_stop(ptr %arguments)      ; a worker's cube may be the endless one
  %microseconds = load i64, ptr @nap_microseconds
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 %microseconds, i32 0)
  br label %wait
finished:
  %has_waited = icmp ne i64 %spun, 0
  %knows_pace = icmp ne i64 %own_cubes, 0
  %may_have_lost = and i1 %has_waited, %knows_pace
  br i1 %may_have_lost, label %judge, label %release
judge:
  %ended = call i64 @nanoseconds()
  %own_time = sub i64 %worked, %began
  %whole_time = sub i64 %ended, %began
  %own_time.f = sitofp i64 %own_time to double
  %whole_time.f = sitofp i64 %whole_time to double
  %own_cubes.f = sitofp i64 %own_cubes to double
  %left.f = sitofp i64 %left to double
  %pace = fdiv double %own_time.f, %own_cubes.f
  %time_alone = fmul double %pace, %left.f
  %lost = fsub double %whole_time.f, %time_alone
  %has_lost = fcmp ogt double %lost, 0.0
  br i1 %has_lost, label %back_off, label %release
back_off:
  %factor = load double, ptr @alone_for_each_lost
  %longest = load double, ptr @longest_alone
  %wanted = fmul double %lost, %factor
  %capped = call double @llvm.minnum.f64(double %wanted, double %longest)
  %span = fptosi double %capped to i64
  %new_until = add i64 %ended, %span
  store atomic i64 %new_until, ptr %until.at monotonic, align 8
  br label %release
release:
  store atomic i64 0, ptr %owned.at release, align 8
  br label %done
done:
  ret void
}

define private void @worker(ptr %slot) nounwind {
entry:
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %number.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %asleep.at = getelementptr %Slot, ptr %slot, i64 0, i32 5
  %lock.at = getelementptr %Slot, ptr %slot, i64 0, i32 6
  %pool = load ptr, ptr %pool.at
  %number = load i64, ptr %number.at
  %lock = load ptr, ptr %lock.at
  %inside.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  br label %rest
rest:
  %seen = phi i64 [0, %entry], [%seen, %sleep], [%seen, %rouse], [%now, %changed], [%joined, %leave]
  br label %watch
watch:
  %spun = phi i64 [0, %rest], [%spun.next, %pause]
  %now = load atomic i64, ptr %pool monotonic, align 8
  %same = icmp eq i64 %now, %seen
  br i1 %same, label %pause, label %changed
pause:
  ; PAUSE
  %spun.next = add i64 %spun, 1
  %spins = load i64, ptr @spins
  %patient = icmp ult i64 %spun, %spins
  br i1 %patient, label %watch, label %drowse
drowse:                                  ; either this sees a new launch, or its waker sees the flag
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %last = load atomic i64, ptr %pool seq_cst, align 8
  %still = icmp eq i64 %last, %seen
  br i1 %still, label %sleep, label %rouse
rouse:                                   ; whoever clears the flag is the one that woke it
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %by_itself = icmp ne i64 %flag, 0
  br i1 %by_itself, label %rest, label %sleep
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %rest
changed:
  %looks_open = trunc i64 %now to i1
  br i1 %looks_open, label %enter, label %rest
enter:                                   ; either this sees the launch closed, or the launch waits
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  %joined = load atomic i64, ptr %pool seq_cst, align 8
  %is_open = trunc i64 %joined to i1
  br i1 %is_open, label %help, label %leave
help:
  call i64 @work(ptr %pool, i64 %number)
  br label %leave
leave:
  atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %rest
}

define private void @wake(ptr %pool, i64 %number, i64 %threads) nounwind {
entry:
  %exists = icmp ult i64 %number, %threads
  br i1 %exists, label %look, label %done
look:
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %number, i32 5
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %number, i32 6
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %asleep = icmp ne i64 %flag, 0
  br i1 %asleep, label %release, label %done
release:
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Gives the number of cubes that this thread ran.
define private i64 @work(ptr %pool, i64 %number) nounwind noinline {
entry:
  %ran.at = alloca i64
  store i64 0, ptr %ran.at
  %kernel.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %arguments.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %chunk.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  %threads.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %chunk = load i64, ptr %chunk.at
  %threads = load i64, ptr %threads.at
  %twice = shl i64 %number, 1
  %left_child = add i64 %twice, 1
  %right_child = add i64 %twice, 2
  call void @wake(ptr %pool, i64 %left_child, i64 %threads)
  call void @wake(ptr %pool, i64 %right_child, i64 %threads)
  br label %share
share:
  %n = phi i64 [%number, %entry], [%n.next, %onward]
  %next.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %n, i32 0
  %end.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %n, i32 1
  %end = load i64, ptr %end.at
  br label %peek
peek:                                    ; reading leaves the line in its owner's cache
  %next = load atomic i64, ptr %next.at monotonic, align 8
  %some = icmp slt i64 %next, %end
  br i1 %some, label %claim, label %onward
claim:
  %first = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %won = icmp slt i64 %first, %end
  br i1 %won, label %run, label %onward
run:
  %past = add i64 %first, %chunk
  %last = call i64 @llvm.smin.i64(i64 %past, i64 %end)
  call void %kernel(ptr %arguments, i64 %first, i64 %last)
  %ran = load i64, ptr %ran.at
  %size = sub i64 %last, %first
  %ran.next = add i64 %ran, %size
  store i64 %ran.next, ptr %ran.at
  %stopped = call zeroext i1 @is_stopped(ptr %arguments)
  br i1 %stopped, label %done, label %peek
onward:
  %after = add i64 %n, 1
  %wraps = icmp eq i64 %after, %threads
  %n.next = select i1 %wraps, i64 0, i64 %after
  %round = icmp eq i64 %n.next, %number
  br i1 %round, label %done, label %share
done:
  %all = load i64, ptr %ran.at
  ret i64 %all
}
