"""JavaScript, for what only the browser knows."""

KEEP_ALIVE_SECONDS = 60  # the shortest interval that a browser grants a tab in the background

# `gr.Timer` would pause while the tab is in the background.
KEEP_ALIVE = f"setInterval(() => trigger('tick'), {KEEP_ALIVE_SECONDS * 1000});"

# sessionStorage belongs to one tab, and outlasts a reload. A browser that blocks it just starts afresh.
RECALL_SESSION = "() => { try { return sessionStorage.getItem('parallelvlm-session') ?? ''; } catch { return ''; } }"
STORE_SESSION = "(session) => { try { sessionStorage.setItem('parallelvlm-session', session); } catch {} }"

# The server cannot know what is in the box by the time that its edit arrives.
EDIT_QUESTION = "(typed, edit) => edit && typed === edit.expected ? edit.text : { __type__: 'update' }"

# A file whose sound alone can be played raises no error, but has no width. These events do not bubble.
WATCH_PLAYER = """
for (const name of ['error', 'loadedmetadata']) {
    element.addEventListener(name, ({ target }) => {
        if (target.matches('video')) target.classList.toggle('unplayable', name === 'error' || !target.videoWidth);
    }, true);
}
"""
