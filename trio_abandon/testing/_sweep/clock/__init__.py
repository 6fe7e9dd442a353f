"""The virtual clock, and the threads and peers that it waits for."""
