"""The host's work between the ops, which turns a step into a whole step. Read in this order:

gaps         the gaps between the ops of any profiled step
original     those of the original
own          those of the replay, which hold the profiler's cost and no host work
unprofiled   both without the profiler's cost, where the host set the pace and so that cost can be measured
work         the difference between the two, which is the host's work. Corrections go here
spend        the pass that puts that work, and the waits for the GPU, into a program
whole_step   timing that program
"""
