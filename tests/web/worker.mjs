// Runs the tests' jobs, in Deno or in a page. A job names a module, and an input for its function.
const next = (outcome) => fetch(new URL("/next", import.meta.url), { method: "POST", body: JSON.stringify(outcome) });

for (let outcome = {}; ;) {
  const { module, input } = await (await next(outcome)).json();
  try {
    const run = (await import(new URL(module, import.meta.url))).default;
    outcome = { value: (await run(input)) ?? null };
  } catch (error) {
    outcome = { error: `${error}\n${error.stack}` };
  }
}
