/* Creates a pool of `threads` threads, including the caller's; 0 means one per core that the affinity mask and the
 * cgroup CPU quota allow. Returns null if they cannot be started. While one run uses the pool, a concurrent run on
 * it is single-threaded. */
stridec_pool *stridec_pool_create(int threads);
void stridec_pool_destroy(stridec_pool *pool);
