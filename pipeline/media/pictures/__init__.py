"""Images and the frames of clips, as a viewer or a player shows them."""
