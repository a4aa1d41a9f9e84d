"""What an answer can be started on, and what a question can name. All of it is model-written."""


def _listed(text: str) -> tuple[str, ...]:
    return tuple(entry.strip() for line in text.strip().splitlines() for entry in line.split(";"))


# Each goes on from "The video shows".
SUBJECTS = _listed("""
a man; a woman; a child; a baby; two people; a group of friends; an elderly couple; a young girl; a boy; a crowd
a person wearing; a man in a; a woman with; a person's hands; a person holding; a person sitting; a person walking
a chef; a teacher; a doctor; a farmer; a mechanic; a news anchor; a singer; a dancer; a painter; a scientist; a worker
a soldier; a police officer; a firefighter; a student; a speaker; a tourist; a magician; a gardener; a fisherman
a soccer match; a basketball game; a tennis player; a swimmer; a runner; a cyclist; a skier; a surfer; a skateboarder
a boxer; a gymnast; a golfer; a climber; a yoga class; a workout; a baseball game; a race; a chess game; a parade
a cat; a kitten; a horse; a cow; a sheep; a bird; an eagle; a duck; a fish; a dolphin; a whale; a lion; a tiger
an elephant; a monkey; a bear; a deer; a fox; a squirrel; a frog; a snake; a turtle; a butterfly; a bee; a penguin
a small animal; a pet; a herd of; a flock of; a white; a black; a brown; a red; a blue; a large; a small; a colorful
a forest; a mountain; a river; a waterfall; a beach; the ocean; a lake; a desert; a meadow; a garden; a park; a farm
a sunset; the night sky; a storm; falling snow; a volcano; a tree; a flower; a field of; a serene; a landscape
a city; a street; a bridge; a market; a village; a building; a house; a castle; a church; a harbor; a stadium
a train; a bus; a truck; a motorcycle; a bicycle; an airplane; a boat; a helicopter; a rocket; a tractor; a vehicle
a kitchen; a living room; a bathroom; an office; a classroom; a laboratory; a factory; a shop; a restaurant; a gym
a pizza; a cake; a salad; a bowl of; a plate of; a glass of; a pan; fresh vegetables; bread; fruit; a recipe for
a guitar; a piano; a drummer; a band; a concert; a wedding; a birthday party; a festival; a meeting; an interview
a smartphone; a laptop; a camera; a robot; a drone; a machine; a watch; a toy; a box; a book; a lamp; a pair of
a website; a spreadsheet; a presentation slide; a graph; a map; a diagram; a logo; a title card; a video game; a menu
a cartoon; an animated character; a 3D animation; a dragon; a superhero; a spaceship; a puppet; a fantasy world
a tutorial on; a demonstration of; a review of; a time-lapse of; an aerial view of; a series of; a sequence of
someone folding; someone cutting; someone drawing; someone repairing; someone cleaning; someone building; someone mixing
someone sewing; someone planting; someone typing; someone opening; someone applying; someone throwing; someone riding
a lone; a pair of hands; a young man; a young woman; a toddler; a family; a team of; a couple; a player; a driver
a close-up view of; a top-down view of; a wide shot of; a blurry; a dimly lit; a brightly lit; a bustling; a quiet
a goat; a pig; a chicken; a wolf; a giraffe; a panda; an owl; a parrot; a mouse; a shark; a lizard; an insect
a highway; an intersection; a sidewalk; a railway station; an airport; a tunnel; a warehouse; a construction site
a backyard; a playground; a lawn; a swimming pool; a campsite; a jungle; a cave; an island; a snowy; a grassy
a table with; a wooden; a metal; a plastic; a bottle of; a pot of; a tray of; a pile of; a set of; a collection of
a computer screen; a mobile app; a text editor; a drawing program; a user interface; a dashboard; a terminal; a chart
a whimsical; a vibrant; a playful; a dramatic; a peaceful; a futuristic; an old; a modern; a simple; a detailed
the process of; the making of; the interior of; the view from; various; several; three; a person using; a person in
someone pouring; someone washing; someone feeding; someone playing; someone showing; someone placing; someone making
""")
# Each goes on from "the".
ACTORS = _listed("""
man; woman; child; boy; girl; person; player; chef; worker; baby; driver; teacher; dancer; crowd; speaker; athlete
cat; horse; bird; animal; fish; monkey; bear; cow; duck; elephant; character; robot; user; main character; artist
""")
THINGS = _listed("""
table; chair; shirt; ball; bottle; box; door; wall; sky; truck; bicycle; boat; train; plate; bowl; phone; laptop
book; hat; bag; tree; flower; building; road; sign; window; floor; background; toy; machine; glass; button; cursor
food; tool; vehicle; container; jacket; field; image; logo; menu; object; liquid; lamp; bed; bus; fence; water
""")
ACTIONS = _listed("""
running; walking; sitting; eating; jumping; talking; sleeping; playing; moving; standing; dancing; cooking; smiling
""")
# Keys of a JSON reply.
KEYS = _listed("""
title; description; summary; caption; objects; people; animals; action; actions; activity; setting; location; scene
colors; mood; subject; main_subject; tags; keywords; category; events; count; time_of_day; weather; text; name; type
background; camera; lighting; label; confidence; indoor; main_object; num_people; topic; genre; answer; reason; style
""")
