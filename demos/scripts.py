"""JavaScript, for what only the browser knows."""

import json
from collections.abc import Mapping, Sequence

KEEP_ALIVE_SECONDS = 60  # the shortest interval that a browser grants a tab in the background

# `gr.Timer` would pause while the tab is in the background.
KEEP_ALIVE = f"setInterval(() => trigger('tick'), {KEEP_ALIVE_SECONDS * 1000});"


def _with_memory(arguments: str, body: str) -> str:
    """Returns a function whose body can use what the tab has `remembered`, and `remember` more.

    sessionStorage belongs to one tab, and outlasts a reload. A browser that blocks it starts afresh with each load.
    """
    return f"""({arguments}) => {{
    const unchanged = {{ __type__: 'update' }};
    try {{ window.remembered ??= JSON.parse(sessionStorage.getItem('parallelvlm')); }} catch {{}}
    window.remembered ??= {{}};
    const remember = (values) => {{
        Object.assign(remembered, values);
        try {{ sessionStorage.setItem('parallelvlm', JSON.stringify(remembered)); }} catch {{}}
    }};
    {body}
}}"""


# Gives the tab's earlier sessions, newest first. The server may never hear of one that another reload cuts short.
SWAP_SESSIONS = _with_memory(
    "session",
    """const earlier = remembered.sessions ?? [];
    remember({ sessions: [session, ...earlier].slice(0, 8) });
    return earlier.join(' ');""",
)

# The server cannot know what is in the box by the time that its edit arrives. It sends it again after a reload.
EDIT_QUESTION = _with_memory(
    "typed, edit",
    """if (!edit || edit.id === remembered.edit) return unchanged;
    remember({ edit: edit.id });
    return edit.expected.includes(typed) ? edit.text : unchanged;""",
)

# From, To and the subtitles belong to one video. Those that were given while there was none are meant for the next.
FORGET_VIDEO = _with_memory(
    "file",
    """const before = remembered.video;
    remember({ video: file?.path });
    if (!before || before === file?.path) return [unchanged, unchanged, unchanged];
    remember({ start: '', end: '' });
    return ['', '', null];""",
)

# A file whose sound alone can be played raises no error, but has no width. These events do not bubble.
WATCH_PLAYER = """
for (const name of ['error', 'loadedmetadata']) {
    element.addEventListener(name, ({ target }) => {
        if (target.matches('video')) target.classList.toggle('unplayable', name === 'error' || !target.videoWidth);
    }, true);
}
"""

# For a part that has moments, or the timeline's slider. A video's own events do not bubble.
PLAY_MOMENTS = """
const playFrom = (seconds) => {
    const video = document.querySelector('#player video:not(.unplayable)');
    if (!video) return null;
    video.currentTime = Number(seconds) + Number(video.dataset.offset);
    video.play().catch(() => {});  // a browser may refuse, and then it still shows that moment
    return video;
};
element.addEventListener('click', ({ target }) => {
    const moment = target.closest('[data-time]');
    if (moment) playFrom(moment.dataset.time)?.scrollIntoView({ block: 'nearest' });
});
element.addEventListener('input', ({ target }) => playFrom(target.value));
element.addEventListener('keydown', (event) => {
    const moments = [...(event.target.closest('.moments')?.querySelectorAll('[data-time]') ?? [])];
    const at = moments.indexOf(event.target), last = moments.length - 1;
    const next = { ArrowUp: at - 1, ArrowLeft: at - 1, ArrowDown: at + 1, ArrowRight: at + 1, Home: 0, End: last };
    if (at < 0 || !(event.key in next) || event.altKey) return;
    event.preventDefault();
    moments[next[event.key]]?.focus();
});
document.addEventListener('timeupdate', ({ target }) => {
    const slider = element.querySelector('input');
    if (slider && target.matches('#player video')) slider.value = target.currentTime - target.dataset.offset;
}, true);
"""

# The chat shows its last line as it grows, unless the visitor has scrolled away. A new question always shows it.
FOLLOW_CHAT = """
let questions = 0, bottom = 0, height = 0;
new MutationObserver(() => {
    const box = element.querySelector('.turns');
    const asked = box.querySelectorAll('.question').length;
    if (asked !== questions || box.scrollTop >= bottom - 8) box.scrollTop = box.scrollHeight;
    const earlierEnd = box.getBoundingClientRect().top + height;
    const endWasInView = height && earlierEnd > 0 && earlierEnd < innerHeight;
    if (box.offsetHeight > height && endWasInView) box.scrollIntoView({ block: 'nearest' });
    questions = asked;
    bottom = box.scrollHeight - box.clientHeight;
    height = box.offsetHeight;
}).observe(element, { childList: true, characterData: true, subtree: true });
"""

# The Live tab's player sends a frame a second of whatever it shows. Gradio skips one while another is on its way.
SEND_FRAMES = """
let stream = null;  // the name of the present one
const part = (selector) => element.querySelector(selector);
const end = () => {
    const video = part('video');
    video.srcObject?.getTracks().forEach((track) => track.stop());
    video.removeAttribute('src');
    Object.assign(video, { srcObject: null, hidden: true });
    if (stream) trigger('stop');
    stream = null;
};
let clicks = 0;
element.addEventListener('click', async ({ target }) => {
    const source = target.dataset.source, video = part('video');
    if (!source) return;
    const click = ++clicks;
    end();
    part('.problem').textContent = '';
    if (source === 'end') return;
    try {
        if (source === 'camera' && !navigator.mediaDevices) throw Error('a camera needs https, or localhost');
        const camera = source === 'camera' && await navigator.mediaDevices.getUserMedia({ video: true });
        if (click !== clicks) return camera && camera.getTracks().forEach((track) => track.stop());
        Object.assign(video, camera ? { srcObject: camera } : { src: video.dataset.example }, { muted: true });
        await video.play();
        video.hidden = false;
        stream = String(Math.random());
    } catch (error) {
        if (click !== clicks) return;
        end();
        part('.problem').textContent = `It cannot be started: ${error.message}`;
    }
});
setInterval(() => {
    const video = part('video');
    if (stream && !element.checkVisibility()) end();  // the visitor has gone to the other tab
    if (!stream || !video.videoWidth) return;
    const scale = Math.min(1, 640 / Math.max(video.videoWidth, video.videoHeight));
    const size = { width: video.videoWidth * scale, height: video.videoHeight * scale };
    const canvas = Object.assign(document.createElement('canvas'), size);
    canvas.getContext('2d').drawImage(video, 0, 0, canvas.width, canvas.height);
    trigger('tick', { stream, jpeg: canvas.toDataURL('image/jpeg', 0.9).split(',')[1] });
}, 1000);
"""


def remember(name: str) -> str:
    """The script that remembers the value for the control whose `elem_id` is `name`."""
    return _with_memory("value", f"remember({{ {name}: value }});")


def recall(choices: Mapping[str, Sequence[str] | None]) -> str:
    """Gives the values of the controls with these ids. A choice that is no longer offered is left out.

    Gradio passes on no event once its connection has broken, so the controls are also read as the page is left.
    """
    body = f"""const controls = Object.entries({json.dumps(choices)});
    addEventListener('pagehide', () => {{
        for (const [id] of controls) {{
            const box = document.querySelector(`#${{id}} :is(textarea, input:checked, input:not([type=radio]))`);
            if (box) remember({{ [id]: box.type === 'number' ? box.valueAsNumber : box.value }});
        }}
    }});
    const isValid = (id, offered) => id in remembered && (!offered || offered.includes(remembered[id]));
    return controls.map(([id, offered]) => isValid(id, offered) ? remembered[id] : unchanged);"""
    return _with_memory("", body)
