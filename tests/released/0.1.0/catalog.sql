BEGIN TRANSACTION;
CREATE TABLE airflows (
	url VARCHAR NOT NULL, 
	sealed_login BLOB NOT NULL, 
	CONSTRAINT pk_airflows PRIMARY KEY (url)
);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE attempts (
	job_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	started DATETIME NOT NULL, 
	ended DATETIME, 
	failure JSON, 
	manifests INTEGER NOT NULL, 
	CONSTRAINT pk_attempts PRIMARY KEY (job_id, number), 
	CONSTRAINT fk_attempts_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "attempts" VALUES(1,1,'2027-01-02 16:57:36.911948','2027-01-02 16:57:44.238604',NULL,1);
INSERT INTO "attempts" VALUES(2,1,'2027-01-02 16:57:44.463514','2027-01-02 16:57:47.535294',NULL,0);
CREATE TABLE checkpoints (
	id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	path VARCHAR NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	best_path VARCHAR, 
	expired DATETIME, 
	CONSTRAINT pk_checkpoints PRIMARY KEY (id), 
	CONSTRAINT fk_checkpoints_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO "checkpoints" VALUES(1,1,'attempt-1/checkpoint-1/manifest.json','90f9c5d6c99e34a4f700d9ccb9915e3f863e3ef9c3f173c02a47401da159390c','attempt-1/checkpoint-1/manifest.json',NULL);
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	"key" VARCHAR NOT NULL, 
	uid VARCHAR NOT NULL, 
	space VARCHAR NOT NULL, 
	store_id INTEGER NOT NULL, 
	base_id INTEGER, 
	work JSON NOT NULL, 
	resources JSON NOT NULL, 
	code JSON NOT NULL, 
	owner JSON NOT NULL, 
	sealed_access BLOB, 
	state VARCHAR NOT NULL, 
	waiting_for VARCHAR, 
	deadline DATETIME, 
	released DATETIME, 
	created DATETIME NOT NULL, 
	ended DATETIME, 
	result JSON, 
	failure JSON, 
	CONSTRAINT pk_jobs PRIMARY KEY (id), 
	CONSTRAINT uq_jobs_key UNIQUE ("key"), 
	CONSTRAINT fk_jobs_space FOREIGN KEY(space) REFERENCES spaces (name), 
	CONSTRAINT fk_jobs_store_id FOREIGN KEY(store_id) REFERENCES stores (id), 
	CONSTRAINT fk_jobs_base_id FOREIGN KEY(base_id) REFERENCES jobs (id)
);
INSERT INTO "jobs" VALUES(1,'9b80f5e4d6a04170b5f3ab432bb0f987','5348e574','default',1,NULL,'{"kind": "train", "spec": {"name": "clicks", "data": {"train": ["/data/clicks"], "validation": [], "label": ["click"], "weight": null, "user": null}, "features": {"categorical": [{"name": "user", "column": null, "table": null, "dim": null}, {"name": "item", "column": null, "table": null, "dim": null}], "multi_valued": [{"name": "tags", "column": null, "table": null, "dim": null, "separator": null, "pooling": "mean"}], "sequence": [{"name": "history", "column": null, "table": "item", "dim": null, "separator": null, "max_length": 4, "target": null}], "numeric": [{"name": "price", "column": null}]}, "model": {"kind": "deepfm", "embedding_dim": 4, "hidden": [16, 8], "cross_layers": 3, "dropout": 0.0, "batch_norm": false, "embedding_l2": 0.0, "losses": {}, "options": {}}, "embeddings": {"min_count": 1, "max_idle_steps": null, "max_memory": null}, "training": {"epochs": 1, "patience": null, "batch_size": 64, "optimizer": "adagrad", "learning_rate": null, "dense_optimizer": null, "dense_learning_rate": null, "ftrl": {"l1": 0.0, "l2": 0.0}, "shuffle": {"rows": 524288, "streams": 8}, "seed": 0, "parent": null}, "checkpoints": {"every": 60.0, "keep": 3}, "resources": {"workers": 1, "threads": null, "shared_memory": true, "restarts": 5, "stall_timeout": 600.0}}, "samples": "07a8ca354cd546fe99f682a10c11741d", "validation": null, "data_end": null}','{"workers": 1, "threads": null, "shared_memory": true, "restarts": 5, "stall_timeout": 600.0}','{}','{"kind": "user", "name": "trainer"}',NULL,'succeeded',NULL,NULL,NULL,'2027-01-02 16:57:36.898891','2027-01-02 16:57:44.240709','{"samples": 500, "metrics": {"train_loss": 0.6624981236457824}, "checkpoint": {"url": "/data/home/store/jobs/1-5348e574/attempt-1/checkpoint-1/manifest.json", "sha256": "90f9c5d6c99e34a4f700d9ccb9915e3f863e3ef9c3f173c02a47401da159390c"}, "epochs": 1, "samples_per_second": 1115.9865331986118, "seconds": {"loading": 0.514, "input": 0.04, "communication": 0.0, "dense": 1.458, "checkpoints": 0.042}, "output": null}',NULL);
INSERT INTO "jobs" VALUES(2,'a48d7a2e2e8b4eb9978eddd3711a6791','073ede4a','default',1,1,'{"kind": "predict", "model": "clicks@1", "samples": "42266ff85c67d54d457ca8015f205b46", "output": "/data/s.parquet", "keep": []}','{"workers": 1, "threads": null, "shared_memory": true, "restarts": 5, "stall_timeout": 600.0}','{}','{"kind": "user", "name": "trainer"}',NULL,'succeeded',NULL,NULL,NULL,'2027-01-02 16:57:44.456908','2027-01-02 16:57:47.535313','{"samples": 20, "metrics": {}, "checkpoint": null, "epochs": null, "samples_per_second": null, "seconds": {"communication": 0.0}, "output": "/data/s.parquet"}',NULL);
CREATE TABLE snapshots (
	id VARCHAR NOT NULL, 
	content JSON NOT NULL, 
	CONSTRAINT pk_snapshots PRIMARY KEY (id)
);
INSERT INTO "snapshots" VALUES('07a8ca354cd546fe99f682a10c11741d','{"files": [{"url": "/data/clicks/part-0.parquet", "size": 22582, "version": "1798909055696201981"}]}');
INSERT INTO "snapshots" VALUES('42266ff85c67d54d457ca8015f205b46','{"files": [{"url": "/data/q/part-0.parquet", "size": 3968, "version": "1798909064449307263"}]}');
CREATE TABLE spaces (
	name VARCHAR NOT NULL, 
	store_id INTEGER NOT NULL, 
	CONSTRAINT pk_spaces PRIMARY KEY (name), 
	CONSTRAINT fk_spaces_store_id FOREIGN KEY(store_id) REFERENCES stores (id)
);
INSERT INTO "spaces" VALUES('default',2);
CREATE TABLE stores (
	id INTEGER NOT NULL, 
	location VARCHAR, 
	sealed_access BLOB, 
	CONSTRAINT pk_stores PRIMARY KEY (id), 
	CONSTRAINT uq_stores_location UNIQUE (location)
);
INSERT INTO "stores" VALUES(1,NULL,NULL);
INSERT INTO "stores" VALUES(2,'/data/other',X'67414141414142724F53794C6270593169724843566F444356525831447161493447535454556873624E30774536752D36324B6E387663434468546877584D306A676F4A5579726E732D793152506C2D657069695659676E6D636E33655A416454793535756861384577423676336D52313961306950416F61414659453761675763644C785534553946505A42412D675F6738565366383442524E734257522D6E625F30456649374A42687A78746A305F2D3035326C2D6A59395F7443364E62376842374556364E53363761714258345267303834584C53435346373737556574623243487A634D325673454846442D625347536D72633D');
CREATE TABLE versions (
	job_id INTEGER NOT NULL, 
	space VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	path VARCHAR NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	as_of DATETIME NOT NULL, 
	published DATETIME, 
	refusal VARCHAR, 
	CONSTRAINT pk_versions PRIMARY KEY (job_id), 
	CONSTRAINT uq_versions_space_name_number UNIQUE (space, name, number), 
	CONSTRAINT fk_versions_job_id FOREIGN KEY(job_id) REFERENCES jobs (id), 
	CONSTRAINT fk_versions_space FOREIGN KEY(space) REFERENCES spaces (name)
);
INSERT INTO "versions" VALUES(1,'default','clicks',1,'attempt-1/checkpoint-1/manifest.json','90f9c5d6c99e34a4f700d9ccb9915e3f863e3ef9c3f173c02a47401da159390c','2027-01-02 16:57:44.240616','2027-01-02 16:57:44.444311',NULL);
CREATE INDEX ix_jobs_state ON jobs (state);
CREATE INDEX ix_checkpoints_job_id ON checkpoints (job_id);
CREATE INDEX ix_checkpoints_expired ON checkpoints (expired);
COMMIT;
