"""Every file reader. A file as people save it gives the same result as a clean one."""
