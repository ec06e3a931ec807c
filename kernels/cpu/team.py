"""Several threads on the work of one token.

All of them enter at team(arena, constants, lanes, steps, team, most). The first to come leads: it
runs the routine, and offers each large step as a job of some parts. The others spin, and take
chunks of parts as they are offered. The leader takes chunks too, so a thread that comes late or has
no core holds up nothing but the chunk that it took. No part's result depends on who does it.

A job is a function f(context, first, stop, worker). The leader writes its fields, and then the
count of chunks that are left. Whoever lowers that count reads the fields only afterwards, and they
stay as they are until every chunk is counted as done.
"""

from __future__ import annotations

from dataflow.kernels.cpu.float_mode import default_mode, swap_mode
from dataflow.kernels.cpu.jit import TEAM_ENTRY
from dataflow.kernels.cpu.llvm_text import Function
from dataflow.kernels.cpu.target import Target

JOB = "ptr %context, i64 %first, i64 %stop, i64 %worker"

# In bytes. The three groups are written at different times, so each has a cache line of its own.
_FIELDS = {"joined": 0, "ended": 8, "left": 64, "job": 72, "given": 80, "parts": 88, "chunks": 96}
_FIELDS["done"] = 128
_CHUNKS_FOR_A_THREAD = 3


def team_functions(target: Target, call: str, rows: int) -> str:
    """`call` is the ordinary entry's parameters, and `rows` its scratch's place in the arena."""
    fields = "\n  ".join(
        f"%{name}.at = getelementptr i8, ptr %team, i64 {at}" for name, at in _FIELDS.items()
    )
    pause = "@llvm.x86.sse2.pause()" if target.is_x86 else "@llvm.aarch64.hint(i32 1)"
    pause = f"call void {pause}" if target.is_x86 or target.is_aarch64 else ""
    helping = Function()
    former = swap_mode(helping, target, default_mode(target))
    helping.do("call void @help(ptr %team, i64 %worker)")
    swap_mode(helping, target, former)
    return f"""
define internal void @take_chunks(ptr %team, i64 %worker) #0 {{
start:
  {fields}
  br label %look
look:
  %left = load atomic i64, ptr %left.at monotonic, align 8
  %is_any = icmp sgt i64 %left, 0
  br i1 %is_any, label %take, label %end
take:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %left.at, i64 %left, i64 %fewer acquire monotonic
  %is_mine = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %is_mine, label %work, label %look
work:
  %job = load ptr, ptr %job.at
  %context = load ptr, ptr %given.at
  %parts = load i64, ptr %parts.at
  %chunks = load i64, ptr %chunks.at
  %chunk = sub i64 %chunks, %left
  %from = mul i64 %chunk, %parts
  %to = add i64 %from, %parts
  %first = udiv i64 %from, %chunks
  %stop = udiv i64 %to, %chunks
  call void %job({JOB})
  %before = atomicrmw add ptr %done.at, i64 1 release
  br label %look
end:
  ret void
}}
define internal void @offer(ptr %team, ptr %job, ptr %context, i64 %parts) #0 {{
start:
  %is_alone = icmp eq ptr %team, null
  br i1 %is_alone, label %alone, label %together
alone:
  call void %job(ptr %context, i64 0, i64 %parts, i64 0)
  ret void
together:
  {fields}
  %joined = load atomic i64, ptr %joined.at monotonic, align 8
  %wanted = mul i64 %joined, {_CHUNKS_FOR_A_THREAD}
  %chunks = call i64 @llvm.smin.i64(i64 %wanted, i64 %parts)
  store ptr %job, ptr %job.at
  store ptr %context, ptr %given.at
  store i64 %parts, ptr %parts.at
  store i64 %chunks, ptr %chunks.at
  store atomic i64 0, ptr %done.at monotonic, align 8
  store atomic i64 %chunks, ptr %left.at release, align 8
  call void @take_chunks(ptr %team, i64 0)
  br label %look
look:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is_done = icmp sge i64 %done, %chunks
  br i1 %is_done, label %end, label %wait
wait:
  {pause}
  br label %look
end:
  ret void
}}
define internal void @help(ptr %team, i64 %worker) #0 {{
start:
  {fields}
  br label %look
look:
  call void @take_chunks(ptr %team, i64 %worker)
  {pause}
  %ended = load atomic i64, ptr %ended.at monotonic, align 8
  %goes_on = icmp eq i64 %ended, 0
  br i1 %goes_on, label %look, label %end
end:
  ret void
}}
define internal void @help_in_default_mode(ptr %team, i64 %worker) #0 {{
{helping.body}
  ret void
}}
define i64 @{TEAM_ENTRY}({call}, ptr %team, i64 %most) #0 {{
start:
  {fields}
  %worker = atomicrmw add ptr %joined.at, i64 1 monotonic
  %leads = icmp eq i64 %worker, 0
  br i1 %leads, label %lead, label %follow
lead:
  %rows = getelementptr i8, ptr %arena, i64 {rows}
  %alarm = call i64 @lanes({call}, ptr %rows, i64 0, ptr %team)
  store atomic i64 1, ptr %ended.at monotonic, align 8
  ret i64 %alarm
follow:
  %has_scratch = icmp slt i64 %worker, %most
  br i1 %has_scratch, label %help, label %end
help:
  call void @help_in_default_mode(ptr %team, i64 %worker)
  br label %end
end:
  ret i64 0
}}"""
