// Keeps a live page from asking or drawing more often than is of use.

const LONGEST_RETRY_MILLISECONDS = 15_000;

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Spread out, so that the pages of a restarted server do not all come back at once.
export const retryDelay = (failures) => Math.min(LONGEST_RETRY_MILLISECONDS, 500 * 2 ** failures) * (0.5 + Math.random() / 2);

// A small file is read within a moment, so the first questions come soon. `began` is from performance.now().
export const pollDelay = (began) => Math.min(500, Math.max(100, (performance.now() - began) / 4));

// Runs at once, then at most once an interval. It never misses the last call, and tries again after a temporary error.
export function throttled(run, milliseconds) {
  let [isBusy, isWanted] = [false, false];
  return async () => {
    isWanted = true;
    if (isBusy) return;
    isBusy = true;
    for (let failures = 0; isWanted; ) {
      isWanted = false;
      try {
        await run();
        failures = 0;
      } catch (error) {
        if (error.temporary) [isWanted, failures] = [true, failures + 1];
        else if (!error.status) reportError(error);
      }
      await pause(failures ? retryDelay(failures) : milliseconds);
    }
    isBusy = false;
  };
}

// Returns a function that says that `part` is out of date. `refresh` then runs once the part is on or near the screen.
export function whenSeen(part, refresh) {
  let [isNear, isStale] = [false, false];
  const check = () => {
    if (!isNear || !isStale || document.hidden) return;
    isStale = false;
    refresh();
  };
  const observe = (entries) => {
    isNear = entries.at(-1).isIntersecting;
    check();
  };
  new IntersectionObserver(observe, { rootMargin: "300px" }).observe(part);
  document.addEventListener("visibilitychange", check);
  return () => {
    isStale = true;
    check();
  };
}
