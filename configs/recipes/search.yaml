# Writes a vector for each photo, which words can search.
#   mmbatch encode search.yaml --embeddings vectors/
#   mmbatch search vectors/ "a photo of a dog"
input: photos/
model: google/siglip-base-patch16-224
