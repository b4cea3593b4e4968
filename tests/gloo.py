"""How a test's Gloo job ends."""

# A Gloo worker thread that frees its last tensor while Python shuts down aborts the process, with
# or without `destroy_process_group`. So a job runs its exit handlers, and skips the shutdown.
EXIT = """
import atexit, os, sys
atexit._run_exitfuncs()
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
"""
