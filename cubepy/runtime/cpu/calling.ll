; How Python calls a kernel, and how Ctrl-C stops one.
;
; A kernel runs without the GIL, so Python cannot run a signal handler meanwhile. Instead the kernel
; calls @poll_for_stop every few tens of microseconds. Once a launch on the main thread has run for
; half a second, that takes the GIL now and then to run the handlers. If one raises, every thread of
; the launch leaves the kernel, and the exception goes to the caller. Shorter launches always finish.
;
; A launch is known by the address of its packed arguments. Only the main thread writes the globals.

@main_thread = private global THREAD_ID 0
@watched = private global ptr null       ; the main thread's launch, once it has polled
@stopped = private global ptr null       ; the same, once a handler has raised
@next_check = private global i64 0       ; nanoseconds, as are the next two
@first_delay = private constant i64 500000000
@later_delay = private constant i64 200000000

declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare THREAD_ID @PyThread_get_thread_ident()
; CLOCK

define void @set_main_thread(THREAD_ID %id) nounwind {
  store THREAD_ID %id, ptr @main_thread
  ret void
}

; A built-in function's C half. `kernel` is an address as an int, and `packed` the arguments as
; bytes, which begin with the count of cubes. It runs them all on this thread.
define ptr @call(ptr %kernel, ptr %packed) nounwind {
entry:
  %run = call ptr @PyLong_AsVoidPtr(ptr %kernel)
  %arguments = call ptr @PyBytes_AsString(ptr %packed)
  %count = load <3 x i64>, ptr %arguments, align 1
  %cubes = call i64 @llvm.vector.reduce.mul.v3i64(<3 x i64> %count)
  %thread = call ptr @PyEval_SaveThread()
  call void %run(ptr %arguments, i64 0, i64 %cubes)
  call void @PyEval_RestoreThread(ptr %thread)
  %raised = call i1 @end_launch(ptr %arguments)
  br i1 %raised, label %fail, label %succeed
fail:
  ret ptr null
succeed:
  call void @Py_IncRef(ptr %packed)
  ret ptr %packed
}

; Forgets a launch that has ended, and gives whether it was stopped. Hold the GIL.
define zeroext i1 @end_launch(ptr %arguments) nounwind {
entry:
  %watched = load ptr, ptr @watched
  %was_watched = icmp eq ptr %watched, %arguments
  br i1 %was_watched, label %forget, label %done
forget:
  %raised = call i1 @is_stopped(ptr %arguments)
  store ptr null, ptr @watched
  store atomic ptr null, ptr @stopped monotonic, align 8
  ret i1 %raised
done:
  ret i1 false
}

define zeroext i1 @is_stopped(ptr %arguments) nounwind {
  %stopped = load atomic ptr, ptr @stopped monotonic, align 8
  %same = icmp eq ptr %stopped, %arguments
  ret i1 %same
}

; Gives whether the launch must stop.
define zeroext i1 @poll_for_stop(ptr %arguments) nounwind {
entry:
  %is_stopped = call i1 @is_stopped(ptr %arguments)
  br i1 %is_stopped, label %stop, label %which_thread
which_thread:
  %me = call THREAD_ID @PyThread_get_thread_ident()
  %main = load THREAD_ID, ptr @main_thread
  %is_main = icmp eq THREAD_ID %me, %main
  br i1 %is_main, label %on_main, label %go_on
on_main:
  %now = call i64 @nanoseconds()
  %watched = load ptr, ptr @watched
  %is_watched = icmp eq ptr %watched, %arguments
  br i1 %is_watched, label %compare_time, label %watch
watch:
  %first_delay = load i64, ptr @first_delay
  %first_check = add i64 %now, %first_delay
  store i64 %first_check, ptr @next_check
  store ptr %arguments, ptr @watched
  br label %go_on
compare_time:
  %next_check = load i64, ptr @next_check
  %is_due = icmp sge i64 %now, %next_check
  br i1 %is_due, label %check, label %go_on
check:
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %gil)
  %later_delay = load i64, ptr @later_delay
  %later_check = add i64 %now, %later_delay
  store i64 %later_check, ptr @next_check
  store ptr %arguments, ptr @watched     ; again, since a handler may have launched a kernel too
  %raised = icmp slt i32 %status, 0
  br i1 %raised, label %tell_others, label %go_on
tell_others:
  store atomic ptr %arguments, ptr @stopped monotonic, align 8
  br label %stop
stop:
  ret i1 true
go_on:
  ret i1 false
}
