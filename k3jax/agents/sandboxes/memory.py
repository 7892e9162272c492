"""The limit on the memory of all a command's processes together.

The kernel sums it only in cgroups, which ordinary users and containers often cannot make. So a
shell outside the command watches /proc. Unlike a thread of ours, it never waits for the GIL.
"""

# `watch_memory MIB OTHERS` returns once the processes use more. OTHERS lists, between spaces, the
# folders in /proc that are not the command's.
WATCH_MEMORY = r"""
is_over() {  # Takes the KiB allowed, a file that each process has, and the fields of it to sum.
  local total=0 process text field
  for process in "${processes[@]}"; do
    [[ $others == *" $process "* ]] && continue
    text=
    read -rd '' text <"$process/$2"
    for field in "${@:3}"; do
      [[ $text =~ $'\n'$field:[[:space:]]*([0-9]+) ]] && ((total += BASH_REMATCH[1]))
    done
  done
  ((total > $1))
}
count_shared() {  # Memory files and System V segments take memory even if no process maps them.
  local inode blocks segment total=0 counted=()
  while read -r inode blocks; do
    [[ ${counted[inode]} ]] || ((counted[inode] = 1, total += blocks * 512))
  done <<<"$(find "${processes[@]/%//fd}" -lname '/memfd:*' -exec stat -Lc '%i %b' {} +)"
  while read -ra segment; do
    [[ ${segment[14]} == rss ]] || ((total += segment[14] + segment[15]))
  done </proc/sysvipc/shm
  shared=$((total / 1024))
}
watch_memory() {
  local most=$(($1 * 1024)) others=$2 processes shared tick
  for ((tick = 1; ; tick++)); do
    # Listed before the wait: between vfork and exec, a new one shows all its parent's memory.
    processes=(/proc/[0-9]*)
    sleep 0.02 >/dev/null
    # RSS is quick to read, but counts a page that forks share once for each of them. PSS does not.
    is_over $most status VmRSS VmSwap && is_over $most smaps_rollup Pss SwapPss && break
    ((tick % 5)) && continue
    count_shared
    ((shared)) && is_over $((most - shared)) smaps_rollup Pss_Anon SwapPss && break
  done 2>/dev/null
  printf '\n[killed: its processes took more than %s MiB of memory]\n' "$1"
}
"""
