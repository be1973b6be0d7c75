"""Sources: the policies of solved tasks, how to read or train them, and how to export one."""
