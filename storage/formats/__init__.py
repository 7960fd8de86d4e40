"""The formats that samples come in. `files.SampleFile` reads any of them."""
