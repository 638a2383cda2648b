"""What a built kernel needs: memory, threads, native calls and the code cache."""
