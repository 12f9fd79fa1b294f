"""What to tell someone who gives forward a placeholder and fills it in afterwards."""

ADVICE = (
    "For a value that exists only after forward, pass `late = gw.Late()` to apply, and keep it with "
    "`ctx.late = late`.\nCall `late.set(value)` after forward, and read `ctx.late.get()` in backward."
)
