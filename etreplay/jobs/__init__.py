"""Running a whole job: its ranks and its repeats, in this process or in workers."""
