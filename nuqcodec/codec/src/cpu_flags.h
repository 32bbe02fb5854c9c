/* Detects the CPU's features. */
#ifndef NUQCODEC_CPU_FLAGS_H
#define NUQCODEC_CPU_FLAGS_H

/* Returns the NQ_CPU_* flags of nuqcodec/host.h that the CPU and the operating system support. */
unsigned nq_detect_cpu_flags(void);

#endif
