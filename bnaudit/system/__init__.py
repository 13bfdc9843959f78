"""What bnaudit needs of the machine: cores and memory, optional packages, a compiler and a progress bar."""
