"""The CPU's native work queue: a ring buffer of kernels, which run in order, each in chunks across the threads.

A record holds the kernel, its number of items, its chunks per thread (0 for a single chunk), its length and its
arguments. Counters are byte positions that only grow. A record is never split at the ring's end: it runs on into
spare room after it.
"""

from __future__ import annotations

import struct

from torchless.engine.codegen import llvm

HEAD = struct.Struct("Pqqq")
RING = 1 << 17
LONGEST = RING // 4  # bytes of one record, and of all queued records together

# The state, in cells of 8 bytes. Those that different threads write lie in different cache lines.
CELLS = {
    "producer_lock": 0,  # held while a thread adds a record, and while it waits for that record
    "threads": 1,
    "pool": 2,  # the address of the function below
    "needs_wakeup": 3,  # workers must be started or woken
    "max_backlog": 4,  # the most work that may be queued
    "backlog": 5,  # the work queued since the queue was last empty
    "last_thread": 6,  # the thread that launched last
    "cooldown": 7,  # launches that stay synchronous after a second thread has launched
    "cores_wanted": 8,  # by other threads, for which workers must leave
    "added": 16,  # the end of the last record
    "deferred_end": 17,  # the end of the last record whose launch returned before it had run
    "claimed": 18,  # a record's position, shifted up by 16 bits, and its next chunk
    "done": 19,  # the end of the last record that has run
    "finished": 32,  # chunks of the running record
    "ring": 48,
}
STATE_BYTES = CELLS["ring"] * 8 + RING + LONGEST
ADDRESSES = "\n".join(f"  %{name} = getelementptr i64, ptr %state, i64 {cell}" for name, cell in CELLS.items())
SERVE, FINISH, RUN, DEFER = range(4)
"""The modes: work until idle for a while; wait for the deferred records; run a record; defer it, if possible."""

SOURCE = """
define {abi}i64 @pool(ptr %state, ptr %record, i64 %mode) {attributes} {{
start:
{addresses}
  %due = load atomic i64, ptr %deferred_end acquire, align 8
  switch i64 %mode, label %launch [i64 {serve}, label %serve  i64 {finish}, label %finish]
serve:
  %idle = phi i64 [0, %start], [%idle_next, %serve]
  %worked = call i1 @run_chunk(ptr %state)
  {pause}
  %reached = load atomic i64, ptr %done monotonic, align 8
  %goal = load atomic i64, ptr %deferred_end monotonic, align 8
  %is_behind = icmp ult i64 %reached, %goal
  %is_busy = or i1 %worked, %is_behind
  %idle_more = add i64 %idle, 1
  %idle_next = select i1 %is_busy, i64 0, i64 %idle_more
  %is_patient = icmp ult i64 %idle_next, {spins}
  %asked = load atomic i64, ptr %cores_wanted monotonic, align 8
  %may_stay = icmp eq i64 %asked, 0
  %keeps_spinning = and i1 %is_patient, %may_stay
  br i1 %keeps_spinning, label %serve, label %end
finish:
  call void @work_until(ptr %state, i64 %due)
  br label %end
launch:
  %head = load {head}, ptr %record
  %kernel = extractvalue {head} %head, 0
  %items = extractvalue {head} %head, 1
  %each = extractvalue {head} %head, 2
  %length = extractvalue {head} %head, 3
  %count = load i64, ptr %threads
  %wanted = mul i64 %each, %count
  %possible = call i64 @llvm.umin.i64(i64 %wanted, i64 %items)
  %countable = call i64 @llvm.umin.i64(i64 %possible, i64 65535)
  %chunks = call i64 @llvm.umax.i64(i64 %countable, i64 1)
  %defers = icmp eq i64 %mode, {defer}
  %sharers = call i64 @llvm.umin.i64(i64 %chunks, i64 %count)
  %is_shared = icmp ugt i64 %sharers, 1
  %is_queued = or i1 %defers, %is_shared
  br i1 %is_queued, label %acquire, label %alone
acquire:
  %was_locked = atomicrmw xchg ptr %producer_lock, i64 1 acquire
  %is_free = icmp eq i64 %was_locked, 0
  br i1 %is_free, label %add, label %taken
taken:
  br i1 %defers, label %refuse, label %alone
alone:
  call void @work_until(ptr %state, i64 %due)
  %arguments = getelementptr {head}, ptr %record, i64 1
  call {abi}void %kernel(ptr %arguments, i64 0, i64 %items)
  br label %end
add:
  %position = load i64, ptr %added
  %offset = and i64 %position, {mask}
  %copy = getelementptr i8, ptr %ring, i64 %offset
  br label %next
next:
  %at = phi i64 [0, %add], [%after, %next]
  %from = getelementptr i8, ptr %record, i64 %at
  %to = getelementptr i8, ptr %copy, i64 %at
  %cell = load volatile i64, ptr %from, align 1
  store i64 %cell, ptr %to
  %after = add i64 %at, 8
  %more = icmp ult i64 %after, %length
  br i1 %more, label %next, label %publish
publish:
  %own_chunks = getelementptr i64, ptr %copy, i64 2
  store i64 %chunks, ptr %own_chunks
  %following = add i64 %position, %length
  store atomic i64 %following, ptr %added release, align 8
  br i1 %defers, label %defer, label %wait
defer:
  store atomic i64 %following, ptr %deferred_end release, align 8
  br label %release
wait:
  call void @work_until(ptr %state, i64 %following)
  br label %release
release:
  store atomic i64 0, ptr %producer_lock release, align 8
  br label %end
refuse:
  ret i64 0
end:
  ret i64 1
}}

define internal void @work_until(ptr %state, i64 %goal) alwaysinline {attributes} {{
start:
{addresses}
  br label %check
check:
  %reached = load atomic i64, ptr %done acquire, align 8
  %is_behind = icmp ult i64 %reached, %goal
  br i1 %is_behind, label %work, label %end
work:
  %worked = call i1 @run_chunk(ptr %state)
  br i1 %worked, label %check, label %rest
rest:
  {pause}
  br label %check
end:
  ret void
}}

; The record is read before its chunk is claimed. If it has been overwritten since, the claim fails.
define internal i1 @run_chunk(ptr %state) alwaysinline {attributes} {{
start:
{addresses}
  %claim = load atomic i64, ptr %claimed acquire, align 8
  %reached = load atomic i64, ptr %done acquire, align 8
  %last = load atomic i64, ptr %added acquire, align 8
  %position = lshr i64 %claim, 16
  %is_next = icmp eq i64 %position, %reached
  %exists = icmp ult i64 %position, %last
  %any = and i1 %is_next, %exists
  br i1 %any, label %try, label %nothing
try:
  %offset = and i64 %position, {mask}
  %record = getelementptr i8, ptr %ring, i64 %offset
  %head = load volatile {head}, ptr %record
  %kernel = extractvalue {head} %head, 0
  %items = extractvalue {head} %head, 1
  %chunks = extractvalue {head} %head, 2
  %length = extractvalue {head} %head, 3
  %chunk = and i64 %claim, 65535
  %taken = add i64 %chunk, 1
  %is_last = icmp eq i64 %taken, %chunks
  %following = add i64 %position, %length
  %next_record = shl i64 %following, 16
  %next_chunk = add i64 %claim, 1
  %next = select i1 %is_last, i64 %next_record, i64 %next_chunk
  %swap = cmpxchg ptr %claimed, i64 %claim, i64 %next acq_rel monotonic
  %won = extractvalue {{i64, i1}} %swap, 1
  br i1 %won, label %run, label %nothing
run:
  %before = mul i64 %chunk, %items
  %after = add i64 %before, %items
  %first = udiv i64 %before, %chunks
  %end = udiv i64 %after, %chunks
  %arguments = getelementptr {head}, ptr %record, i64 1
  call {abi}void %kernel(ptr %arguments, i64 %first, i64 %end)
  %others = atomicrmw add ptr %finished, i64 1 acq_rel
  %with_this = add i64 %others, 1
  %is_whole = icmp eq i64 %with_this, %chunks
  br i1 %is_whole, label %complete, label %worked
complete:
  store atomic i64 0, ptr %finished monotonic, align 8
  store atomic i64 %following, ptr %done release, align 8
  br label %worked
worked:
  ret i1 true
nothing:
  ret i1 false
}}
""".format(
    abi=llvm.ABI,
    attributes=llvm.ATTRIBUTES,
    addresses=ADDRESSES,
    head="{ptr, i64, i64, i64}",
    mask=RING - 1,
    spins=150_000,
    serve=SERVE,
    finish=FINISH,
    defer=DEFER,
    pause="call void @llvm.x86.sse2.pause()" if llvm.IS_X86 else "call void @llvm.aarch64.hint(i32 1)",
)
