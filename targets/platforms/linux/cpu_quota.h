/* The CPU quota of this process's control groups. cpu_quota.py computes the same value. */

static int has_list_item(const char *list, const char *item) {
  for (size_t length; *list; list += length + (list[length] == ',')) {
    length = strcspn(list, ",");
    if (length == strlen(item) && !strncmp(list, item, length)) return 1;
  }
  return 0;
}

/* mountinfo writes a space, a tab, a newline or a backslash as a backslash and three octal digits. */
static char *unescape_path(char *path) {
  char *to = path;
  for (const char *from = path; *from; from++) {
    int is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
    *to++ = is_escape ? (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0')) : *from;
    if (is_escape) from += 3;
  }
  *to = 0;
  return path;
}

static FILE *open_in_directory(const char *directory, const char *name) {
  char path[PATH_MAX];
  return snprintf(path, sizeof path, "%s/%s", directory, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* Returns field `index` (0 or 1) of a file of integers, or 0 if the file is absent or starts with "max". */
static double read_integer_field(const char *directory, const char *name, int index) {
  long long fields[2] = {0, 0};
  FILE *file = open_in_directory(directory, name);
  if (!file) return 0;
  int count = fscanf(file, "%lld %lld", &fields[0], &fields[1]);
  fclose(file);
  return index < count ? (double)fields[index] : 0;
}

/* Lowers `cores` to the quota of the group in `directory`, and of each ancestor up to the mount point, which is
 * the first `mount_length` characters. Truncates `directory`. */
static int apply_group_quotas(char *directory, size_t mount_length, int is_v2, int cores) {
  for (;;) {
    double quota = read_integer_field(directory, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    double period = read_integer_field(directory, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2);
    if (quota > 0 && period > 0 && quota / period < cores) cores = (int)((quota + period - 1) / period);
    char *separator = strrchr(directory + mount_length, '/');
    if (!separator) return cores;
    *separator = 0;
  }
}

/* Lowers `cores` by the quotas of `group` under each mount of its hierarchy. */
static int apply_hierarchy_quotas(const char *root, const char *group, int is_v2, int cores) {
  FILE *mounts = open_in_directory(root, "proc/self/mountinfo");
  char *line = NULL, directory[PATH_MAX];
  for (size_t capacity = 0; mounts && getline(&line, &capacity, mounts) > 0;) {
    /* ID PARENT DEVICE MOUNT_ROOT MOUNT_POINT OPTIONS [TAGS...] - TYPE SOURCE SUPER_OPTIONS */
    char *rest = strstr(line, " - "), *fields[8], *cursor = line;
    if (!rest) continue;
    for (int i = 0; i < 8; i++) {
      if (i == 5) cursor = rest + 3;
      fields[i] = cursor ? strsep(&cursor, " \n") : NULL;
    }
    if (!fields[4] || !fields[7] || strcmp(fields[5], is_v2 ? "cgroup2" : "cgroup")) continue;
    if (!is_v2 && !has_list_item(fields[7], "cpu")) continue;
    const char *mount_root = unescape_path(fields[3]), *mount_point = unescape_path(fields[4]);
    size_t prefix = strcmp(mount_root, "/") ? strlen(mount_root) : 0;
    if (strncmp(group, mount_root, prefix) || (group[prefix] && group[prefix] != '/')) continue;
    if (!strncmp(group + prefix, "/..", 3) && (!group[prefix + 3] || group[prefix + 3] == '/')) continue;
    if (snprintf(directory, sizeof directory, "%s%s%s", root, mount_point, group + prefix) < PATH_MAX)
      cores = apply_group_quotas(directory, strlen(root) + strlen(mount_point), is_v2, cores);
  }
  free(line);
  if (mounts) fclose(mounts);
  return cores;
}

/* Returns `cores`, or the smallest quota in cores, rounded up, if that is less. /proc and /sys are under `root`. */
static int apply_cpu_quota(const char *root, int cores) {
  FILE *groups = open_in_directory(root, "proc/self/cgroup");
  char *line = NULL;
  for (size_t capacity = 0; groups && getline(&line, &capacity, groups) > 0;) {
    char *group = line; /* ID:CONTROLLERS:GROUP, with no controllers in cgroup v2 */
    line[strcspn(line, "\n")] = 0;
    strsep(&group, ":");
    const char *controllers = strsep(&group, ":");
    if (group && (!*controllers || has_list_item(controllers, "cpu")))
      cores = apply_hierarchy_quotas(root, group, !*controllers, cores);
  }
  free(line);
  if (groups) fclose(groups);
  return cores;
}
