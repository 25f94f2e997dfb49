"""Built-in English text, written for this project, for commands that run with no data file."""

# Each passage keeps to one topic, and no two share one: the topical role depends on that.
PASSAGES = (
    "The baker mixes flour, water and salt long before dawn. She kneads the dough until it is smooth, then leaves it "
    "to rise beside the warm oven. By six the loaves are brown, and the smell of fresh bread fills the street.",
    "A telescope gathers light from distant stars and galaxies. Astronomers measure how a star dims when a planet "
    "crosses it. From that small shadow they work out the size of the planet and the length of its orbit.",
    "The striker took the ball near the halfway line and ran past two defenders. Her shot beat the goalkeeper but hit "
    "the post. The referee blew his whistle a minute later, and the match ended without a goal.",
    "The central bank raised interest rates again on Thursday. Prices have climbed faster than wages for two years, "
    "and many families now borrow to pay their rent. Investors sold shares, fearing that profits would fall.",
    "When the patient arrived at the hospital, he had a high fever and a painful cough. A nurse took his blood while "
    "the doctor listened to his lungs. They found an infection and gave him medicine for ten days.",
    "The orchestra tuned while the audience found its seats. Then the conductor lifted her hand, and the violins began "
    "a slow, quiet melody. A flute answered them, and soon the drums and trumpets joined the music.",
    "Heavy rain fell on the hills all night, and by morning the river had burst its banks. The flood covered roads and "
    "fields. Forecasters expect the storm to move east, bringing strong wind and thunder to the coast.",
    "The judge asked the jury to consider only the evidence. One witness said that she had seen the thief leave the "
    "shop, but the lawyer doubted her story. After a short trial, the court found the man not guilty.",
    "Our program crashed whenever the computer ran out of memory. An engineer read the code and found a loop that "
    "copied every file twice. She fixed the bug, added a test, and sent the new software to the server.",
    "Wolves hunt in packs, and they can follow a herd of deer for days. The animals talk to each other by howling "
    "across the forest. In spring the mother hides her cubs in a den, where bears cannot reach them.",
    "The train left the station at noon with three hundred passengers. It crossed a long bridge, entered a tunnel, and "
    "stopped at a red signal. A guard walked through the carriages, checking tickets and explaining the delay.",
    "Plant tomatoes in rich soil after the last frost. Water the roots often, but keep the leaves dry, and pull out "
    "any weeds. By late summer the garden will give you more fruit than you can pick.",
    "The king gathered his army and marched north to the castle. His soldiers surrounded the walls for a whole winter, "
    "but the enemy would not surrender. At last the queen offered a treaty, and the war was over.",
    "Why do some children learn to read so quickly? Teachers say that pupils who hear stories at home come to school "
    "knowing more words. Small classes, good books and patient lessons help the other students catch up.",
    "The painter set a blank canvas by the window and chose a wide brush. He began the portrait in blue and grey, "
    "adding red only at the end. Today the picture hangs in a museum, among works by far more famous artists.",
    "Fishermen leave the harbour when the tide turns. Their boats sail far out to sea, where the crew drop nets into "
    "the cold waves. If the catch is good, the captain steers back to port with a deck full of cod.",
)
