/* The kernel's one-line files, in /sys and /proc. */
#ifndef BOOT_SYSFS_H
#define BOOT_SYSFS_H

/* Reads the first line of a file, or gives "". */
const char *read_line(const char *folder, const char *name, char *line, int capacity);

#endif
