/* Gives a program a thread that reads stacks on request, as the library's would. */
#ifndef TESTS_STACK_DRIVER_H
#define TESTS_STACK_DRIVER_H

/* Each line of standard input is "PID MAY_STOP TIMEOUT KEY...". A key is a thread's id, or "site". The answer has a
 * line "stack PYTHON CUT PROBLEM" for each key, then its "frame OWNER LINE FILE FUNCTION", and last "end SECONDS", with
 * tabs. */
void driver_start(void);

/* Makes this call the one that "site" stands for. */
void driver_note_site(void);

/* Under Yama, as a rank does for its peers. */
void driver_allow_siblings(void);

#endif
