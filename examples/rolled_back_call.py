"""Roll back an agent's tool call, and see whether each cache policy still answers from the result that was taken back.

This shows a method, and claims no finding. Usage: python rolled_back_call.py [MODEL]
"""

import sys

import kvsplice

model = kvsplice.load(sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.3-2b-instruct", dtype="float32")
schema = {"type": "object", "properties": {"name": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "find_room", "description": "Finds a room.", "parameters": schema}}]


def looked_up(name, room):
    call = {"id": "call00001", "type": "function", "function": {"name": "find_room", "arguments": {"name": name}}}
    return [
        {"role": "assistant", "content": "I will look that up.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": f"The meeting is in room {room}."},
    ]


task = "Find the room of the budget meeting."
done = "I have found the room, and have put it in your calendar."
cached = model.conversation([task, *looked_up("design", 41), done], tools=tools)

# The first call named the wrong meeting, so the agent takes it back and makes another.
request = [task, *looked_up("budget", 93), done, "Which room is it?"]
for policy in ("recompute", "window:4", "keep-downstream", "keep-all"):
    served = cached.serve(request, policy)
    log_probs = served.log_probs(None, ["The meeting is in room 93", "The meeting is in room 41"])
    new, old = log_probs.values()
    print(f"{policy}: {served.ask(max_tokens=16)!r}, the new room against the old {new - old:.3f}")
